// A ring of memory that a side stream fills ahead of its reader. Decoding ahead and streaming both run on it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "base/host_device.hpp"
#include "welter/device.hpp"

namespace welter {

inline constexpr std::size_t kSlotAlignment = 256;

/// Slots are filled and read in the same order, and one is read at a time. Events keep a slot from being read before it
/// is full, and from being filled before its last reader is done. Nothing here waits on the host.
///
/// An `Event` has `record(queue)`, and `hold_back(queue)` to make a queue wait for the latest record. Tests give one
/// that lets the two queues lag at random.
template <class Event>
class Ring {
 public:
  using Key = std::uint64_t;

  /// `memory` is aligned to `kSlotAlignment`.
  Ring(std::span<std::byte> memory, const Queue& side) : memory_(memory), side_(side) {}

  [[nodiscard]] std::size_t bytes() const { return memory_.size(); }
  [[nodiscard]] std::size_t slots() const { return slots_.size(); }
  /// The key of the slot that was started `back` slots before the latest.
  [[nodiscard]] Key latest(std::size_t back = 0) const { return slots_[slots_.size() - 1 - back].key; }

  /// Makes later fills wait for all that is in `queue` now.
  void follow(const Queue& queue) {
    reached_.record(queue);
    reached_.hold_back(side_);
  }

  /// Makes `queue` wait for all fills so far.
  void join(const Queue& queue) {
    reached_.record(side_);
    reached_.hold_back(queue);
  }

  /// Starts `fill(memory, side queue)` on a new slot, or returns false if there is no room for it yet.
  template <class Fill>
  bool start(Key key, std::size_t slot_bytes, const Fill& fill) {
    const std::optional<std::size_t> offset = room_for(slot_bytes);
    if (!offset) return false;
    fill(memory_.subspan(*offset, slot_bytes), side_);
    if (spare_events_.empty()) spare_events_.emplace_back();
    spare_events_.back().record(side_);
    slots_.push_back({key, *offset, slot_bytes, std::move(spare_events_.back())});
    spare_events_.pop_back();
    return true;
  }

  /// Gives the earliest slot of this key to `queue`, and drops the slots before it. If there is none, it drops them all
  /// and starts `fill`, for which the empty ring must have room.
  template <class Fill>
  std::span<std::byte> take(Key key, std::size_t slot_bytes, const Fill& fill, const Queue& queue) {
    while (!slots_.empty() && slots_.front().key != key) drop();
    if (slots_.empty()) start(key, slot_bytes, fill);
    slots_.front().filled.hold_back(queue);
    return memory_.subspan(slots_.front().offset, slots_.front().bytes);
  }

  /// Every reader of the slot that was taken is in `queue` by now.
  void release(const Queue& queue) {
    follow(queue);
    drop();
  }

 private:
  struct Slot {
    Key key;
    std::size_t offset;
    std::size_t bytes;
    Event filled;
  };

  /// A fill that is still under way does no harm, since the next one in its place comes later in the same stream.
  void drop() {
    spare_events_.push_back(std::move(slots_.front().filled));
    slots_.pop_front();
  }

  [[nodiscard]] std::optional<std::size_t> room_for(std::size_t slot_bytes) const {
    const auto fitting = [&](std::size_t start, std::size_t end) {
      return start + slot_bytes <= end ? std::optional(start) : std::nullopt;
    };
    if (slots_.empty()) return fitting(0, bytes());
    const std::size_t first = slots_.front().offset;
    const std::size_t end =
        round_up(slots_.back().offset + std::max<std::size_t>(slots_.back().bytes, 1), kSlotAlignment);
    if (end <= first) return fitting(end, first);
    return fitting(end, bytes()) ? std::optional(end) : fitting(0, first);
  }

  std::span<std::byte> memory_;
  Queue side_;
  std::deque<Slot> slots_;
  std::vector<Event> spare_events_;
  Event reached_;
};

}  // namespace welter
