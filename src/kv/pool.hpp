// The KV cache's pool: whole planes of corrections, for sheets that have more of them than patches.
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

/// One lane acts, and all get its result, which is not negative.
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

/// | used, refusals | owner, plane | owner, plane | ...
///
/// An entry names the sheet that owns it, so that whatever a reused page holds, it cannot free another's entry.
struct OverflowPool {
  using Owner = SharedWord::Value;  ///< 0 is none.
  static constexpr int kHeaderBytes = 16;

  std::byte* memory;
  int entries;
  int entry_bytes;

  WELTER_HOST_DEVICE static constexpr int entry_bytes_for(PageShape shape) {
    return kHeaderBytes + shape.correction_bytes();
  }

  [[nodiscard]] WELTER_HOST_DEVICE std::byte* plane(int link) const { return entry(link) + kHeaderBytes; }

  [[nodiscard]] WELTER_HOST_DEVICE bool is_held(int link, Owner by) const {
    return link > 0 && link <= entries && owner(link).read() == by;
  }

  /// A link to an entry that now belongs to `by`, or 0 if the pool is full.
  [[nodiscard]] WELTER_HOST_DEVICE int take(Owner by) const {
    if (by_one_lane([&] { return int{used().add(1) < static_cast<Owner>(entries)}; }) != 0) {
      // The count has reserved an entry, so the search ends early unless the pool did not start as zeros.
      const auto start = static_cast<Word>(by * 0x9e3779b97f4a7c15 >> 33);
      for (Word step = 0; step < 4U * entries + 1024; step += kLanes) {
        const auto link_of = [&](int lane) { return static_cast<int>((start + step + lane) % entries) + 1; };
        for (Word free = lanes_where([&](int lane) { return owner(link_of(lane)).read() == 0; }); free != 0;
             free &= free - 1) {
          const int link = link_of(lowest_one(free));
          if (by_one_lane([&] { return int{owner(link).replace(0, by) == 0}; }) != 0) return link;
        }
      }
    }
    for_lanes([&](int lane) {
      if (lane != 0) return;
      used().add(~Owner{0});
      SharedWord(memory + 8).add(1);
    });
    return 0;
  }

  /// Does nothing unless `by` holds the entry.
  WELTER_HOST_DEVICE void give_back(int link, Owner by) const {
    for_lanes([&](int lane) {
      if (lane == 0 && link > 0 && link <= entries && owner(link).replace(by, 0) == by) used().add(~Owner{0});
    });
  }

  /// The first of a sheet's tokens that is lost, or 16.
  [[nodiscard]] WELTER_HOST_DEVICE int first_lost(int link) const {
    if (link < -kPageTokens || link > entries) return 0;
    return link < 0 ? -link - 1 : kPageTokens;
  }

 private:
  [[nodiscard]] WELTER_HOST_DEVICE std::byte* entry(int link) const {
    return memory + kHeaderBytes + std::int64_t{link - 1} * entry_bytes;
  }
  [[nodiscard]] WELTER_HOST_DEVICE SharedWord owner(int link) const { return SharedWord(entry(link)); }
  [[nodiscard]] WELTER_HOST_DEVICE SharedWord used() const { return SharedWord(memory); }
};

}  // namespace welter::kv
