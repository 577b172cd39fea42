// Error checks and device selection for every file that calls the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string>
#include <type_traits>

#include "welter/device.hpp"
#include "welter/error.hpp"

struct CUctx_st;

namespace welter::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so that the next launch's check does not report it again.
  throw Error(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
}

inline cudaStream_t stream_of(const Queue& queue) { return static_cast<cudaStream_t>(queue.stream); }

template <class Handle, cudaError_t (*kDestroy)(Handle)>
struct Destroy {
  void operator()(Handle handle) const { kDestroy(handle); }
};
template <class Handle, cudaError_t (*kDestroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle, kDestroy>>;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using OwnedEvent = Owned<cudaEvent_t, cudaEventDestroy>;

/// On the current device.
inline OwnedStream create_stream(unsigned flags) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, flags), "creating a stream");
  return OwnedStream(stream);
}

/// On the current device.
inline OwnedEvent create_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return OwnedEvent(event);
}

/// Makes a device current for one scope, and then gives the thread back the context that it had, or none. Selecting
/// the earlier device instead would create a context there, on GPU 0 for a thread that never chose one.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  CUctx_st* previous_ = nullptr;
};

/// For destructors: releases something with its device current, unless the driver has already shut down.
template <class Release>
void on_device(Device device, const Release& release) noexcept {
  try {
    const DeviceGuard guard(device);
    release();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a driver that is gone has released everything.
  }
}

}  // namespace welter::cuda
