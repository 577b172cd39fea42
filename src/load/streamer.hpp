// Copying weights from the host before their turn.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "welter/device.hpp"

#pragma GCC visibility push(default)
namespace welter {

/// One model's weights on one device. It learns the order of their use, and a stream of its own keeps a ring of memory
/// filled with the ones that come next, from one pass into the next. A weight out of order only waits.
///
/// Any thread and any stream of the device may use it. It never allocates device memory, and only a weight's destructor
/// waits on the host.
class Streamer {
 public:
  /// `ring` is on the device, is aligned to 256 bytes, and outlives this object.
  Streamer(std::span<std::byte> ring, Device device);
  ~Streamer();

 private:
  friend class StreamedWeight;
  struct State;
  std::unique_ptr<State> state_;
};

/// A weight that must be brought into a *slot* of device memory for each use. Its bytes outlive it and do not change,
/// and all that wrote them or used the ring's memory is in `queue` when it is made.
class StreamedWeight {
 public:
  /// The slot gets a copy of `bytes`, which should be pinned host memory.
  StreamedWeight(std::shared_ptr<Streamer> streamer, std::span<const std::byte> bytes, const Queue& queue);
  ~StreamedWeight();
  StreamedWeight(const StreamedWeight&) = delete;
  StreamedWeight& operator=(const StreamedWeight&) = delete;

  [[nodiscard]] std::size_t slot_bytes() const { return bytes_.size(); }

  /// Returns a slot of the ring, which is full for the work that comes next in `queue`. Call `release` after enqueueing
  /// that work. Returns null if the ring cannot serve: the slot is larger than the ring, another slot is taken, or the
  /// queue is being captured, since a graph would write to the ring at times that the streamer does not know.
  [[nodiscard]] const std::byte* take(const Queue& queue) const;
  void release(const Queue& queue) const;

  /// Fills the caller's own slot, which is aligned to 256 bytes, in `queue`. A CUDA graph can capture this.
  void fill(std::byte* slot, const Queue& queue) const { copy_bytes(bytes_, slot, queue); }

 private:
  friend class Streamer;

  std::shared_ptr<Streamer> streamer_;
  std::span<const std::byte> bytes_;
  std::uint64_t key_ = 0;  // It stays 0 if the slot is larger than the ring.
};

}  // namespace welter
#pragma GCC visibility pop
