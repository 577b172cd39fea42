// How a GPU cuts sequences into parts. Under a CUDA graph only the device knows their lengths, so each warp works it
// out.
#pragma once

#include <algorithm>
#include <climits>

#include "layout/cache_attention.hpp"

namespace welter::layout {

/// A sequence that is cut, whose parts have the slots from `first_slot` on.
struct CutSequence {
  int sequence = -1;
  int parts = 1;
  int first_slot = 0;
};

/// What the blocks of one slot do. The sequence is negative if they have nothing to do.
struct Part : CutSequence {
  int rank = 0;           ///< Among the sequences that are cut.
  int cut_sequences = 0;  ///< In the whole call.
};

/// The parts of the cut sequences come first, so that the longest work starts first. The whole sequences follow, and
/// the slots that are not needed come last, where they delay nothing.
class Cutter {
 public:
  /// `wave_parts` parts keep the GPU busy, and none is cut to fewer than `least_pages` pages.
  Cutter(const AttentionJob& job, int wave_parts, int least_pages)
      : sequences_(job.sequences),
        fixed_parts_(job.splits),
        least_pages_(least_pages),
        // Finer parts shorten the tail when there are several waves anyway.
        wanted_parts_(std::clamp(job.sequences, wave_parts, 2 * wave_parts)),
        most_pages_(std::min({job.table_pages, job.window > 0 ? (job.window - 1) / kPageTokens + 2 : INT_MAX,
                              INT_MAX / std::max(job.sequences, 1)})) {
    if (fixed_parts_ == 0 && (most_pages_ < kLeastCut * least_pages_ || wanted_parts_ == 1)) fixed_parts_ = 1;
  }

  /// The most parts that the cut sequences have together. Rounding makes at most 2 of 1.5.
  [[nodiscard]] WELTER_HOST_DEVICE int cut_slots() const {
    return fixed_parts_ == 0 ? 4 * wanted_parts_ / 3 + 1 : fixed_parts_ > 1 ? sequences_ * fixed_parts_ : 0;
  }

  [[nodiscard]] int slots() const { return cut_slots() + (fixed_parts_ > 1 ? 0 : sequences_); }

  /// The parts of a sequence, if all are long and equal.
  [[nodiscard]] int usual_parts() const {
    return fixed_parts_ > 0 ? fixed_parts_ : std::max(1, wanted_parts_ / std::max(sequences_, 1));
  }

  [[nodiscard]] WELTER_HOST_DEVICE Part part(const std::int32_t* lengths, int slot) const {
    if (fixed_parts_ > 0) {
      const int sequence = slot / fixed_parts_;
      return {{sequence, fixed_parts_, sequence * fixed_parts_}, sequence, sequences_};
    }
    PerLane<int> longest{};
    const int total = sum_over_lanes([&](int lane) {
      int sum = 0;
      for (int sequence = lane; sequence < sequences_; sequence += kLanes) {
        const int pages = pages_of(lengths[sequence]);
        sum += pages;
        longest[lane] = pages > longest[lane] ? pages : longest[lane];
      }
      return sum;
    });
    const float page_share = static_cast<float>(wanted_parts_) / static_cast<float>(total > 0 ? total : 1);
    const auto parts_at = [&](int sequence) {
      return sequence < sequences_ ? parts_of(pages_of(lengths[sequence]), page_share) : 0;
    };
    const bool cuts_any = parts_of(max_over_lanes([&](int lane) { return longest[lane]; }), page_share) > 1;

    Part found;
    int next_slot = 0;
    for (int first = 0; cuts_any && first < sequences_; first += kLanes) {
      PerLane<int> parts{};
      Word cut = lanes_where([&](int lane) { return (parts[lane] = parts_at(first + lane)) > 1; });
      for (; cut != 0; cut &= cut - 1, ++found.cut_sequences) {
        const int owner = lowest_one(cut);
        const int count = max_over_lanes([&](int lane) { return lane == owner ? parts[lane] : 0; });
        if (slot >= next_slot && slot < next_slot + count) {
          found = {{first + owner, count, next_slot}, found.cut_sequences, found.cut_sequences};
        }
        next_slot += count;
      }
    }
    if (slot >= next_slot && parts_at(slot - next_slot) == 1) {
      found.sequence = slot - next_slot;
      found.first_slot = slot;
    }
    return found;
  }

 private:
  /// Merging parts costs about as much as this many rounds over the fewest pages.
  static constexpr int kLeastCut = 4;

  [[nodiscard]] WELTER_HOST_DEVICE int pages_of(int length) const {
    const int pages = length > 0 ? (length - 1) / kPageTokens + 1 : 0;
    return pages < most_pages_ ? pages : most_pages_;
  }

  [[nodiscard]] WELTER_HOST_DEVICE int parts_of(int pages, float page_share) const {
    const auto fair = static_cast<int>(rintf(static_cast<float>(pages) * page_share));
    if (fair < 2 || pages < kLeastCut * least_pages_) return 1;
    return fair * least_pages_ <= pages ? fair : pages / least_pages_;
  }

  int sequences_;
  int fixed_parts_;  ///< 0 if each sequence gets its share of `wanted_parts_`.
  int least_pages_;
  int wanted_parts_;
  int most_pages_;
};

}  // namespace welter::layout
