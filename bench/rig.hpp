// The instruments of a benchmark: a clock and independent checks, for the CPU or for one GPU.
#pragma once

#include <memory>
#include <span>

#include "tolerance.hpp"
#include "tune/stopwatch.hpp"
#include "welter/matrix.hpp"

namespace welter::bench {

/// Every pointer is on the rig's device, and all work is in the order of its queue.
class Rig : public Stopwatch {
 public:
  using Stopwatch::Stopwatch;

  [[nodiscard]] virtual std::int64_t memory_bytes() const = 0;
  /// The size of the last level of cache.
  [[nodiscard]] virtual std::int64_t cache_bytes() const = 0;

  virtual void fill(std::span<std::byte> memory, int byte) = 0;
  /// Reads the memory as fast as the device can, and does nothing with it.
  virtual void read(std::span<const std::byte> memory) = 0;
  virtual void reference(const DenseView& weights, const Bf16* x, std::int64_t tokens, Expected* expected) = 0;
  /// The largest `relative_error` in y, against `expected` repeated as often as it takes.
  virtual float worst_error(std::span<const Bf16> y, std::span<const Expected> expected) = 0;
  virtual std::int64_t count_differences(std::span<const Bf16> first, const Bf16* second) = 0;
};

/// This exists only in a CUDA build.
std::unique_ptr<Rig> make_gpu_rig(Device device);

/// Throws if there is no such device.
std::unique_ptr<Rig> make_rig(Device device, int threads);

}  // namespace welter::bench
