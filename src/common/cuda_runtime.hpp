// Error checks and device selection for every file that calls the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "welter/device.hpp"
#include "welter/error.hpp"

namespace welter::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so that the next launch's check does not report it again.
  throw Error(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
}

inline cudaStream_t stream_of(const Queue& queue) { return static_cast<cudaStream_t>(queue.stream); }

/// Makes a device current for one scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device) : wanted_(device.cuda_index) {
    check(cudaGetDevice(&previous_), "finding the current device");
    // Also when the index is unchanged: on a new thread this is what binds the context that driver calls need.
    check(cudaSetDevice(wanted_), "selecting the device");
  }
  ~DeviceGuard() {
    if (previous_ != wanted_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int wanted_;
  int previous_ = 0;
};

}  // namespace welter::cuda
