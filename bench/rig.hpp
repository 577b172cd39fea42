// The instruments of a benchmark: a clock and independent checks, for the CPU or for one GPU.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "tolerance.hpp"
#include "welter/error.hpp"
#include "welter/matrix.hpp"

namespace welter::bench {

/// A kernel crashed or hangs. Nothing more can run in this process.
class DeviceLost : public Error {
 public:
  using Error::Error;
};

/// Runs recorded work that many times, back to back, and returns the microseconds of each.
using Replay = std::function<std::vector<double>(int times)>;

/// Every pointer is on the rig's device, and all work is in the order of its queue.
class Rig {
 public:
  Rig() = default;
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  virtual ~Rig() = default;

  [[nodiscard]] virtual Queue queue() const = 0;
  [[nodiscard]] virtual std::int64_t memory_bytes() const = 0;
  /// The size of the last level of cache.
  [[nodiscard]] virtual std::int64_t cache_bytes() const = 0;
  /// On a GPU, captures the work in a graph.
  virtual Replay record(const std::function<void()>& work) = 0;
  /// Waits for the queue. Throws DeviceLost if it failed or is stuck.
  virtual void wait() = 0;

  virtual void fill(std::span<std::byte> memory, int byte) = 0;
  /// Reads the memory as fast as the device can, and does nothing with it.
  virtual void read(std::span<const std::byte> memory) = 0;
  virtual void reference(const DenseView& weights, const Bf16* x, std::int64_t tokens, Expected* expected) = 0;
  /// The largest `relative_error` in y, against `expected` repeated as often as it takes.
  virtual float worst_error(std::span<const Bf16> y, std::span<const Expected> expected) = 0;
  virtual std::int64_t count_differences(std::span<const Bf16> first, const Bf16* second) = 0;
};

std::unique_ptr<Rig> make_cpu_rig(int threads);
/// Only in a CUDA build.
std::unique_ptr<Rig> make_gpu_rig(Device device);

/// Throws if there is no such device.
std::unique_ptr<Rig> make_rig(Device device, int threads);

/// Replaces a buffer that is too small. If that fails it stays as it was, since earlier trials still launch into it.
void make_room(Buffer& buffer, std::size_t bytes, Device device);

}  // namespace welter::bench
