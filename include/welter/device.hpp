// Where work runs, and memory that lives there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#pragma GCC visibility push(default)
namespace welter {

/// The CPU, or one CUDA device.
struct Device {
  int cuda_index = -1;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index) { return {index}; }
  [[nodiscard]] constexpr bool is_cuda() const { return cuda_index >= 0; }
  bool operator==(const Device&) const = default;
};

/// An engine's own allocator: that many bytes on a GPU, aligned to 256, which are free in the order of the queue's
/// stream. The last copy of the pointer gives them back, once no work uses them.
using Lender = std::shared_ptr<std::byte> (*)(std::size_t bytes, Device device);

/// Where a call runs. Every pointer passed beside it must be readable on `device`.
/// On a GPU the work is enqueued on `stream`; on the CPU it is finished when the call returns.
struct Queue {
  Device device;
  void* stream = nullptr;  ///< A cudaStream_t.
  int threads = 0;         ///< CPU threads; 0 is OpenMP's default.
  Lender lend = nullptr;   ///< If given, encoding and loading take their GPU scratch from it and not from the driver.
};

struct GpuProperties {
  std::string name;
  int compute_capability = 0;  ///< 90 for sm_90.
  int multiprocessors = 0;
  int shared_bytes_per_multiprocessor = 0;
  int shared_bytes_per_block = 0;
  std::int64_t l2_bytes = 0;
  std::int64_t memory_bytes = 0;
  int largest_cluster = 8;  ///< In blocks. Schedules assume less where the driver reports room for less.
  /// These two are the peak rates of the GPU's model, whatever its clocks are just now. The defaults are an H100's.
  int memory_gigabytes_per_second = 3352;
  int clock_megahertz = 1980;
};

bool built_with_cuda();

/// Zero in a CPU-only build, and on a machine without a driver.
int gpu_count();

/// Throws if there is no such GPU.
const GpuProperties& gpu_properties(Device device);

/// Copies between any two of host and device memory, in the queue's order.
void copy_bytes(std::span<const std::byte> from, std::byte* to, const Queue& queue);

/// Waits for everything in the queue, and throws if any of it failed.
void synchronize(const Queue& queue);

/// Uninitialised memory on a device, aligned to 256 bytes.
class Buffer {
 public:
  Buffer() = default;
  Buffer(std::size_t bytes, Device device);
  /// From the queue's lender, if it has one. Any stream may use the memory at once.
  static Buffer scratch(std::size_t bytes, const Queue& queue);

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] std::size_t size() const { return memory_ ? bytes_ : 0; }
  [[nodiscard]] std::span<std::byte> span() const { return {data(), size()}; }
  template <class T>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(data());
  }

 private:
  struct Free {
    Device device;
    std::shared_ptr<std::byte> loan;
    void operator()(std::byte* memory) const;
  };
  std::unique_ptr<std::byte, Free> memory_;
  std::size_t bytes_ = 0;
};

}  // namespace welter
#pragma GCC visibility pop
