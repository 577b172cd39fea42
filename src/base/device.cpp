#include "welter/device.hpp"

#include <fmt/core.h>
#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "base/driver.hpp"
#include "base/gpu.hpp"
#include "base/stand_in.hpp"
#include "welter/error.hpp"

#ifdef WELTER_HAS_CUDA
#include <cudaTypedefs.h>

#include <vector>

#include "base/cuda/runtime.hpp"
#endif

namespace welter {
namespace {

constexpr std::align_val_t kAlignment{256};

/// A child of fork() inherits OpenMP's record of its threads but not the threads, and would wait for them for ever. So
/// the forking thread's team is ended first. Parent and child each start a new one when they next need it.
[[gnu::constructor]] void end_team_before_each_fork() {
  pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
}

void require_gpu(Device device) {
  if (device.cuda_index >= 0 && device.cuda_index < gpu_count()) return;
  if (!built_with_cuda()) throw Error(driver_status().problem);
  const std::string why = gpu_count() == 0 ? driver_status().problem : fmt::format("devices found: {}", gpu_count());
  throw Error(fmt::format("there is no CUDA device {} ({})", device.cuda_index, why));
}

#ifdef WELTER_HAS_CUDA
/// A GPU that shares the host's memory may report no rate, and then keeps the default.
void query_rates(GpuProperties& gpu, int index) {
  const auto attribute = [&](cudaDeviceAttr which) -> std::int64_t {
    int value = 0;
    cuda::check(cudaDeviceGetAttribute(&value, which, index), "reading the GPU's clocks");
    return value;
  };
  // Clocks are in kHz, and memory makes two transfers in each cycle.
  const std::int64_t kilobits = 2 * attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth);
  if (const auto rate = static_cast<int>(kilobits / 8'000'000); rate > 0) gpu.memory_gigabytes_per_second = rate;
  if (const auto rate = static_cast<int>(attribute(cudaDevAttrClockRate) / 1000); rate > 0) gpu.clock_megahertz = rate;
}

std::vector<GpuProperties> query_gpus() {
  std::vector<GpuProperties> gpus;
  for (int index = 0; index < gpu_count(); ++index) {
    cudaDeviceProp found{};
    cuda::check(cudaGetDeviceProperties(&found, index), "reading the GPU's properties");
    gpus.push_back({found.name, found.major * 10 + found.minor, found.multiProcessorCount,
                    static_cast<int>(found.sharedMemPerMultiprocessor), static_cast<int>(found.sharedMemPerBlockOptin),
                    found.l2CacheSize, static_cast<std::int64_t>(found.totalGlobalMem)});
    query_rates(gpus.back(), index);
  }
  return gpus;
}

/// Looks a function up through the runtime, so that the library does not link the driver.
template <class Function>
Function driver_function(const char* name) {
  void* found = nullptr;
  cuda::check(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault), "opening the driver");
  return reinterpret_cast<Function>(found);
}

struct ContextCalls {
  PFN_cuCtxGetCurrent_v4000 get = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  PFN_cuCtxSetCurrent_v4000 set = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
};

const ContextCalls& context_calls() {
  static const ContextCalls calls;
  return calls;
}
#endif

}  // namespace

#ifdef WELTER_HAS_CUDA
cuda::DeviceGuard::DeviceGuard(Device device) {
  context_calls().get(&previous_);
  check(cudaSetDevice(device.cuda_index), "selecting the device");
}

cuda::DeviceGuard::~DeviceGuard() {
  CUcontext current = nullptr;
  context_calls().get(&current);
  if (current != previous_) context_calls().set(previous_);
}

bool built_with_cuda() { return true; }

int gpu_count() {
  static const int count = [] {
    int found = 0;
    return cudaGetDeviceCount(&found) == cudaSuccess ? found : 0;
  }();
  return count;
}

const GpuProperties& real_gpu_properties(Device device) {
  require_gpu(device);
  static const std::vector<GpuProperties> gpus = query_gpus();
  return gpus[device.cuda_index];
}

const GpuProperties& gpu_properties(Device device) {
  require_gpu(device);
  static const std::vector<GpuProperties> gpus = [] {
    const char* isa = std::getenv("WELTER_GPU_ISA");
    std::vector<GpuProperties> held;
    held.reserve(gpu_count());
    for (int index = 0; index < gpu_count(); ++index) {
      held.push_back(held_to(real_gpu_properties(Device{index}), isa == nullptr ? "" : isa));
    }
    return held;
  }();
  return gpus[device.cuda_index];
}
#else
bool built_with_cuda() { return false; }

int gpu_count() { return 0; }

const GpuProperties& gpu_properties(Device device) {
  require_gpu(device);
  __builtin_unreachable();
}
#endif

void require_supported(Device device) {
  if (!device.is_cuda()) return;
  const GpuProperties& gpu = gpu_properties(device);
  if (gpu.compute_capability < 80) {
    throw Error(fmt::format("{} is an sm_{} GPU; Welter needs sm_80 or later", gpu.name, gpu.compute_capability));
  }
}

void copy_bytes(std::span<const std::byte> from, std::byte* to, const Queue& queue) {
  if (!queue.device.is_cuda()) {
    std::ranges::copy(from, to);
    return;
  }
  require_gpu(queue.device);
#ifdef WELTER_HAS_CUDA
  const cuda::DeviceGuard guard(queue.device);
  cuda::check(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyDefault, cuda::stream_of(queue)), "copying");
#endif
}

void synchronize(const Queue& queue) {
  if (!queue.device.is_cuda()) return;
  require_gpu(queue.device);
#ifdef WELTER_HAS_CUDA
  const cuda::DeviceGuard guard(queue.device);
  cuda::check(cudaStreamSynchronize(cuda::stream_of(queue)), "waiting for the stream");
#endif
}

Buffer::Buffer(std::size_t bytes, Device device) : memory_(nullptr, Free{device, nullptr}), bytes_(bytes) {
  // Rounding a larger size up to the alignment could wrap round to a small one.
  if (bytes > PTRDIFF_MAX) throw Error(fmt::format("a buffer of {} bytes is larger than any memory", bytes));
  if (!device.is_cuda()) {
    memory_.reset(static_cast<std::byte*>(::operator new(bytes, kAlignment)));
    return;
  }
  require_gpu(device);
#ifdef WELTER_HAS_CUDA
  const cuda::DeviceGuard guard(device);
  void* memory = nullptr;
  cuda::check(cudaMalloc(&memory, bytes), "allocating GPU memory");
  memory_.reset(static_cast<std::byte*>(memory));
#endif
}

Buffer Buffer::scratch(std::size_t bytes, const Queue& queue) {
  if (queue.lend == nullptr || !queue.device.is_cuda()) return {bytes, queue.device};
  const std::shared_ptr<std::byte> loan = queue.lend(bytes, queue.device);
  synchronize(queue);  // Earlier work in the stream may still be using these bytes.
  Buffer buffer;
  buffer.memory_ = {loan.get(), Free{queue.device, loan}};
  buffer.bytes_ = bytes;
  return buffer;
}

void Buffer::Free::operator()(std::byte* memory) const {
  if (loan) return;
  if (!device.is_cuda()) {
    ::operator delete(memory, kAlignment);
    return;
  }
#ifdef WELTER_HAS_CUDA
  cuda::on_device(device, [&] { cudaFree(memory); });
#endif
}

}  // namespace welter
