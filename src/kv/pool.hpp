// The KV cache's overflow pool. It holds a whole plane of corrections for each sheet whose patches cannot.
#pragma once

#include <atomic>

#include "base/simt/warp.hpp"
#include "kv/page.hpp"

namespace welter::kv {

/// Orders the lanes' accesses to memory.
WELTER_HOST_DEVICE void sync_lanes() {
#ifdef __CUDA_ARCH__
  __syncwarp();
#endif
}

template <class Action>
WELTER_HOST_DEVICE void in_one_lane(const Action& action) {
  for_lanes([&](int lane) {
    if (lane == 0) action();
  });
}

/// One lane runs `action`, and all get its result, which must not be negative.
template <class Action>
WELTER_HOST_DEVICE int by_one_lane(const Action& action) {
  return max_over_lanes([&](int lane) { return lane == 0 ? action() : 0; });
}

/// A word that other warps, or other threads of a CPU, change at the same time.
class SharedWord {
 public:
  using Value = unsigned long long;

  WELTER_HOST_DEVICE explicit SharedWord(std::byte* at) : word_(reinterpret_cast<Value*>(at)) {}

  // The functions that change it return what it held.
#ifdef __CUDA_ARCH__
  WELTER_HOST_DEVICE Value read() { return *static_cast<volatile Value*>(word_); }
  WELTER_HOST_DEVICE Value add(Value amount) { return atomicAdd(word_, amount); }
  WELTER_HOST_DEVICE Value replace(Value expected, Value wanted) { return atomicCAS(word_, expected, wanted); }
#else
  WELTER_HOST_DEVICE Value read() { return std::atomic_ref(*word_).load(); }
  WELTER_HOST_DEVICE Value add(Value amount) { return std::atomic_ref(*word_).fetch_add(amount); }
  WELTER_HOST_DEVICE Value replace(Value expected, Value wanted) {
    std::atomic_ref(*word_).compare_exchange_strong(expected, wanted);
    return expected;
  }
#endif

 private:
  Value* word_;
};

/// The pool:  | used, refusals | owner, plane | owner, plane | ...
/// The spill:                  | owner, plane | owner, plane | ...
///
/// An entry names the sheet that owns it, so that whatever a reused page holds, it cannot free another's entry.
/// A *link* is the number of an entry. The pool's start at 1, and the spill's after `kSpillLinks`.
struct OverflowPool {
  using Owner = SharedWord::Value;  ///< 0 is none.
  static constexpr int kHeaderBytes = 16;
  static constexpr int kSpillLinks = 1 << 30;

  std::byte* memory;
  int entries;
  int entry_bytes;
  std::byte* spill;
  int most_spill_entries;
  KvSpillCounts* spill_counts;

  /// No head's values are wider than its keys.
  WELTER_HOST_DEVICE static constexpr int entry_bytes_for(HeadShape shape) {
    return kHeaderBytes + shape.sheet_shape(0).correction_bytes();
  }

  [[nodiscard]] WELTER_HOST_DEVICE int spill_entries() const {
    if (most_spill_entries == 0) return 0;
    const std::int64_t backed = spill_counts->entries;
    return backed < 0 ? 0 : backed < most_spill_entries ? static_cast<int>(backed) : most_spill_entries;
  }

  [[nodiscard]] WELTER_HOST_DEVICE bool has(int link) const {
    return link > kSpillLinks ? link - kSpillLinks <= spill_entries() : link > 0 && link <= entries;
  }

  [[nodiscard]] WELTER_HOST_DEVICE std::byte* plane(int link) const { return entry(link) + kHeaderBytes; }

  [[nodiscard]] WELTER_HOST_DEVICE Owner owner_of(int link) const { return has(link) ? owner(link).read() : 0; }

  /// Returns a link to an entry that now belongs to `by`, or 0 if there is no room.
  [[nodiscard]] WELTER_HOST_DEVICE int take(Owner by) const {
    const int spilled = spill_entries();
    // The last free entries take long to find, so they stay free if there is a spill.
    int link = take_among(0, entries, spilled > 0 ? entries - entries / 16 : entries, by);
    if (link == 0) link = take_among(kSpillLinks, spilled, spilled, by);
    if (link == 0) in_one_lane([&] { SharedWord(memory + 8).add(1); });
    return link;
  }

  /// Does nothing unless `by` holds the entry. One thread calls it.
  WELTER_HOST_DEVICE void give_back(int link, Owner by) const {
    if (has(link) && owner(link).replace(by, 0) == by) used(link).add(~Owner{0});
  }

  /// The first of a sheet's tokens that is lost, or 16.
  [[nodiscard]] WELTER_HOST_DEVICE int first_lost(int link) const {
    if (link > 0) return has(link) ? kPageTokens : 0;
    return link == 0 ? kPageTokens : link < -kPageTokens ? 0 : -link - 1;
  }

 private:
  /// Searches the `count` links after `before`, unless `most_used` of them are in use.
  [[nodiscard]] WELTER_HOST_DEVICE int take_among(int before, int count, int most_used, Owner by) const {
    if (count == 0) return 0;
    if (by_one_lane([&] { return int{used(before + 1).add(1) < static_cast<Owner>(most_used)}; }) != 0) {
      // The count has reserved an entry, so the search ends early unless the memory did not start as zeros. Its stride
      // is a prime above any count, so it visits every entry, and soon leaves a part that filled before the pool grew.
      constexpr Owner kStride = 2654435761;
      const Owner start = by * 0x9e3779b97f4a7c15 >> 33;
      for (Word step = 0; step < 4U * count + 1024; step += kLanes) {
        PerLane<int> links{};
        Word free = lanes_where([&](int lane) {
          links[lane] = before + 1 + static_cast<int>((start + step + lane) * kStride % count);
          return owner(links[lane]).read() == 0;
        });
        for (; free != 0; free &= free - 1) {
          const int link = max_over_lanes([&](int lane) {
            return lane == lowest_one(free) && owner(links[lane]).replace(0, by) == 0 ? links[lane] : 0;
          });
          if (link != 0) return link;
        }
      }
    }
    in_one_lane([&] { used(before + 1).add(~Owner{0}); });
    return 0;
  }

  [[nodiscard]] WELTER_HOST_DEVICE std::byte* entry(int link) const {
    return (link > kSpillLinks ? spill : memory + kHeaderBytes) + std::int64_t{(link - 1) % kSpillLinks} * entry_bytes;
  }
  [[nodiscard]] WELTER_HOST_DEVICE SharedWord owner(int link) const { return SharedWord(entry(link)); }

  /// The count of the pool or of the spill, whichever has this link.
  [[nodiscard]] WELTER_HOST_DEVICE SharedWord used(int link) const {
    return SharedWord(link > kSpillLinks ? reinterpret_cast<std::byte*>(&spill_counts->used) : memory);
  }
};

}  // namespace welter::kv
