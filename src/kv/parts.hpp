// How a GPU cuts sequences into parts. Under a CUDA graph only the device knows their lengths, so each warp decides.
#pragma once

#include <algorithm>
#include <climits>

#include "kv/attention.hpp"

namespace welter::kv {

/// A sequence, whose parts have the slots from `first_slot` on. It is negative if there is none.
struct SequenceParts {
  int sequence = -1;
  int parts = 1;
  int first_slot = 0;
};

/// The parts of the cut sequences come first, so that the longest work starts first. The whole sequences follow, the
/// longer first, and the slots that are not needed come last, where they delay little.
///
/// One SM cannot read much more than its share. So sequences are cut into one wave of equal parts if they allow that,
/// and otherwise into a few waves of small ones.
class Cutter {
 public:
  /// `wave_parts` parts fill the GPU evenly, and none is cut to fewer than `least_pages` pages.
  Cutter(const AttentionJob& job, int wave_parts, int least_pages)
      : sequences_(job.sequences),
        fixed_parts_(job.splits),
        least_pages_(least_pages),
        wave_parts_(wave_parts),
        // A few sequences get nearly equal parts anyway, and their short steps would feel the idle slots.
        most_parts_(4 * job.sequences <= wave_parts ? wave_parts : kWaves * wave_parts),
        most_pages_(std::min({job.table_pages, job.window > 0 ? (job.window - 1) / kPageTokens + 2 : INT_MAX,
                              INT_MAX / std::max(job.sequences, 1)})) {
    if (fixed_parts_ == 0 && most_pages_ < kLeastCut * least_pages_) fixed_parts_ = 1;
  }

  /// The most parts that the cut sequences have together.
  [[nodiscard]] int cut_slots() const {
    return fixed_parts_ == 0 ? most_parts_ : fixed_parts_ > 1 ? sequences_ * fixed_parts_ : 0;
  }

  [[nodiscard]] int slots() const { return cut_slots() + (fixed_parts_ > 1 ? 0 : sequences_); }

  /// The slots that equal sequences use if one wave holds them, and otherwise all.
  [[nodiscard]] int first_wave_slots() const {
    return fixed_parts_ == 0 && sequences_ > 1 && sequences_ <= wave_parts_ ? wave_parts_ : slots();
  }

  /// The parts of a sequence, if all are long and equal.
  [[nodiscard]] int usual_parts() const {
    return fixed_parts_ > 0 ? fixed_parts_ : std::max(1, wave_parts_ / std::max(sequences_, 1));
  }

  [[nodiscard]] WELTER_HOST_DEVICE SequenceParts at_slot(const std::int32_t* lengths, int slot) const {
    if (fixed_parts_ > 0) return fixed(slot / fixed_parts_);
    const Grain grain = grain_for(lengths);
    const SequenceParts cut = find(lengths, grain, [&](int /*rank*/, int end_slot) { return slot < end_slot; });
    if (cut.sequence >= 0) return cut;
    const int sequence = in_place(lengths, grain, slot - cut.first_slot);
    return {parts_at(lengths, grain, sequence) == 1 ? sequence : -1, 1, slot};
  }

  /// Counts only the sequences that are cut.
  [[nodiscard]] WELTER_HOST_DEVICE SequenceParts cut_sequence(const std::int32_t* lengths, int wanted_rank) const {
    if (fixed_parts_ > 0) return fixed_parts_ > 1 && wanted_rank < sequences_ ? fixed(wanted_rank) : SequenceParts{};
    return find(lengths, grain_for(lengths), [&](int rank, int /*end_slot*/) { return rank == wanted_rank; });
  }

 private:
  static constexpr int kWaves = 3;
  static constexpr int kLeastCut = 4;   ///< In `least_pages`: a shorter sequence gains less than merging costs.
  static constexpr int kSmallPart = 8;  ///< In `least_pages`: smaller parts are not worth a second wave.
  static constexpr int kBands = 4;      ///< Of lengths, each half the mean wide. A full sort would gain little more.

  struct Grain {
    int part_pages;
    int most_parts;  ///< Of one sequence. It is 1 if none is cut.
    int band_pages;  ///< 0 if the sequences keep their order.
  };

  WELTER_HOST_DEVICE static int lesser(int first, int second) { return first < second ? first : second; }
  WELTER_HOST_DEVICE static int greater(int first, int second) { return first > second ? first : second; }

  [[nodiscard]] WELTER_HOST_DEVICE SequenceParts fixed(int sequence) const {
    return {sequence, fixed_parts_, sequence * fixed_parts_};
  }

  [[nodiscard]] WELTER_HOST_DEVICE int pages_of(int length) const {
    return length > 0 ? lesser((length - 1) / kPageTokens + 1, most_pages_) : 0;
  }

  [[nodiscard]] WELTER_HOST_DEVICE Grain grain_for(const std::int32_t* lengths) const {
    PerLane<int> sums{};
    PerLane<int> counts{};
    const int longest = max_over_lanes([&](int lane) {
      int most = 0;
      for (int sequence = lane; sequence < sequences_; sequence += kLanes) {
        const int pages = pages_of(lengths[sequence]);
        sums[lane] += pages;
        counts[lane] += pages > 0;
        most = greater(most, pages);
      }
      return most;
    });
    if (longest < kLeastCut * least_pages_) return {1, 1, 0};
    const int total = sum_over_lanes([&](int lane) { return sums[lane]; });
    const int count = sum_over_lanes([&](int lane) { return counts[lane]; });
    const int each = wave_parts_ / count;
    if (std::int64_t{10} * total * each >= std::int64_t{7} * wave_parts_ * longest) {
      return {greater(longest / each, least_pages_), each, 0};
    }
    const int small = lesser(kSmallPart * least_pages_, (total - 1) / wave_parts_ + 1);
    const int part_pages = greater(greater((total - 1) / most_parts_ + 1, small), least_pages_);
    return {part_pages, greater(longest / part_pages, 1), each == 0 ? greater(total / count / 2, 1) : 0};
  }

  /// Sequences by band, and within a band by number. So the last wave is short, and no SM works long after the others.
  [[nodiscard]] WELTER_HOST_DEVICE int in_place(const std::int32_t* lengths, Grain grain, int place) const {
    if (grain.band_pages == 0 || place >= sequences_) return place;
    PerLane<int> reaching[kBands]{};
    for_lanes([&](int lane) {
      for (int sequence = lane; sequence < sequences_; sequence += kLanes) {
        const int pages = pages_of(lengths[sequence]);
        WELTER_UNROLL
        for (int band = 1; band < kBands; ++band) reaching[band][lane] += pages >= band * grain.band_pages;
      }
    });
    int least = 0;
    int end = INT_MAX;
    int longer = 0;
    WELTER_UNROLL
    for (int band = 1; band < kBands; ++band) {
      const int count = sum_over_lanes([&](int lane) { return reaching[band][lane]; });
      if (place < count) {
        least = band * grain.band_pages;
      } else if (end == INT_MAX) {
        end = band * grain.band_pages;
        longer = count;
      }
    }
    place -= longer;
    for (int first = 0; first < sequences_; first += kLanes) {
      const Word found = lanes_where([&](int lane) {
        const int pages = first + lane < sequences_ ? pages_of(lengths[first + lane]) : -1;
        return pages >= least && pages < end;
      });
      if (place < count_ones(found)) {
        return first + count_ones(lanes_where([&](int lane) { return lanes_before(found, lane) <= place; })) - 1;
      }
      place -= count_ones(found);
    }
    return sequences_;
  }

  /// 0 past the last sequence.
  [[nodiscard]] WELTER_HOST_DEVICE int parts_at(const std::int32_t* lengths, Grain grain, int sequence) const {
    if (sequence >= sequences_) return 0;
    const int pages = grain.most_parts > 1 ? pages_of(lengths[sequence]) : 0;
    return pages < kLeastCut * least_pages_ ? 1 : greater(lesser(pages / grain.part_pages, grain.most_parts), 1);
  }

  /// The first cut sequence that `is_wanted`. If there is none, `first_slot` is the one after all their parts.
  template <class Test>
  [[nodiscard]] WELTER_HOST_DEVICE SequenceParts find(const std::int32_t* lengths, Grain grain,
                                                      const Test& is_wanted) const {
    int slot = 0;
    int rank = 0;
    for (int first = 0; grain.most_parts > 1 && first < sequences_; first += kLanes) {
      PerLane<int> parts{};
      Word cut = lanes_where([&](int lane) { return (parts[lane] = parts_at(lengths, grain, first + lane)) > 1; });
      for (; cut != 0; cut &= cut - 1) {
        const int owner = lowest_one(cut);
        const int count = max_over_lanes([&](int lane) { return lane == owner ? parts[lane] : 0; });
        if (is_wanted(rank++, slot + count)) return {first + owner, count, slot};
        slot += count;
      }
    }
    return {-1, 1, slot};
  }

  int sequences_;
  int fixed_parts_;  ///< 0 if the lengths decide.
  int least_pages_;
  int wave_parts_;
  int most_parts_;
  int most_pages_;
};

}  // namespace welter::kv
