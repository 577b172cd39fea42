// How a GPU divides attention's work, in the manner of Stream-K. The pages of all sequences are laid end to end and cut
// into equal *ranges*. Under a CUDA graph only the device knows the sequences' lengths, so each warp finds its own.
#pragma once

#include "kv/attention.hpp"

namespace welter::kv {

/// The pages of one sequence that lie in one range.
struct Segment {
  int sequence;  ///< It is negative after a range's last segment.
  int first_page;
  int end_page;
  bool is_whole;  ///< No other range has a part of this sequence.
};

/// The ranges that hold parts of one sequence.
struct RangeSpan {
  int first;
  int count;
};

/// A sequence takes one *step* for each page. One that has queries but no page takes a step too, to write its zeros.
WELTER_HOST_DEVICE int steps_of(const SequenceView& sequence) {
  return sequence.queries > 0 ? greater(sequence.end_page - sequence.first_page, 1) : 0;
}

/// Walks through the segments of one range.
struct RangeCursor {
  int sequence = 0;
  int skipped_steps = 0;  ///< The steps of `sequence` that lie in earlier ranges.
  int steps_left = 0;

  WELTER_HOST_DEVICE Segment next(const Attention& attention) {
    for (; steps_left > 0 && sequence < attention.sequences; ++sequence) {
      const SequenceView view = attention.sequence(sequence);
      const int steps = lesser(steps_of(view) - skipped_steps, steps_left);
      if (steps == 0) continue;
      const int first_page = view.first_page + skipped_steps;
      steps_left -= steps;
      skipped_steps = 0;
      return {sequence++, first_page, lesser(first_page + steps, view.end_page), steps == steps_of(view)};
    }
    return {-1, 0, 0, false};
  }
};

/// All lanes of a warp call its functions together, and get the same answer.
struct Ranges {
  int count;  ///< With little work, the last ranges are empty.

  /// If the caller has fixed the number of splits, each range is one part of one sequence instead.
  static Ranges of(const Attention& attention, int wanted_count) {
    return {attention.splits > 0 ? attention.sequences * attention.splits : wanted_count};
  }

  /// With fixed splits a range has one sequence, which may have too few queries for this row of a key-value head.
  WELTER_HOST_DEVICE static bool lacks_row(const Attention& attention, int range, int row) {
    return attention.splits > 0 &&
           row >= attention.sequence(range / attention.splits).queries * std::int64_t{attention.group()};
  }

  [[nodiscard]] WELTER_HOST_DEVICE RangeCursor cursor(const Attention& attention, int range) const {
    if (attention.splits > 0) {
      const int steps = steps_of(attention.sequence(range / attention.splits));
      const int part_steps = ceil_div(steps, attention.splits);
      const int skipped = range % attention.splits * part_steps;
      return {range / attention.splits, skipped, lesser(part_steps, steps - skipped)};
    }
    const int total = steps_before(attention, attention.sequences);
    const int steps = range_steps(total);
    int skipped = range * steps;
    if (skipped >= total) return {};
    for (int first = 0;; first += kLanes) {
      PerLane<int> counts{};
      const int all = sum_over_lanes([&](int lane) {
        return counts[lane] = first + lane < attention.sequences ? steps_of(attention.sequence(first + lane)) : 0;
      });
      if (skipped >= all) {
        skipped -= all;
        continue;
      }
      // A binary search finds the last of these sequences that starts no later than the range.
      int found = 0;
      int before = 0;
      WELTER_UNROLL
      for (int stride = kLanes / 2; stride > 0; stride /= 2) {
        const int sum = sum_over_lanes([&](int lane) { return lane < found + stride ? counts[lane] : 0; });
        if (sum > skipped) continue;
        found += stride;
        before = sum;
      }
      return {first + found, skipped - before, steps};
    }
  }

  [[nodiscard]] WELTER_HOST_DEVICE RangeSpan span(const Attention& attention, int sequence) const {
    const int own_steps = steps_of(attention.sequence(sequence));
    if (own_steps == 0) return {0, 0};
    if (attention.splits > 0) {
      return {sequence * attention.splits, ceil_div(own_steps, ceil_div(own_steps, attention.splits))};
    }
    const int steps = range_steps(steps_before(attention, attention.sequences));
    const int before = steps_before(attention, sequence);
    return {before / steps, (before + own_steps - 1) / steps - before / steps + 1};
  }

 private:
  [[nodiscard]] WELTER_HOST_DEVICE int range_steps(int total) const { return ceil_div(total, count); }

  WELTER_HOST_DEVICE static int steps_before(const Attention& attention, int end) {
    return sum_over_lanes([&](int lane) {
      int sum = 0;
      for (int sequence = lane; sequence < end; sequence += kLanes) sum += steps_of(attention.sequence(sequence));
      return sum;
    });
  }
};

}  // namespace welter::kv
