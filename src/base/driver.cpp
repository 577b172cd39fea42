#include "base/driver.hpp"

#ifdef WELTER_HAS_CUDA
#include <cuda_runtime_api.h>
#include <fmt/core.h>
#endif

namespace welter {

#ifdef WELTER_HAS_CUDA
namespace {

/// A program runs on every driver of its toolkit's major release.
std::string old_driver(int version) {
  constexpr int kMajor = CUDART_VERSION / 1000;
  const std::string found =
      fmt::format("the NVIDIA driver is too old: it supports CUDA {}.{}, and this build of Welter needs CUDA {}",
                  version / 1000, version % 1000 / 10, kMajor);
  if (version < 12000)
    return found + (kMajor == 12 ? ". Install driver 525 or later" : ". Install driver 580 or later");
  return found + ". Install driver 580 or later, or Welter's wheel for CUDA 12 (`make wheel`)";
}

std::string problem_with(int driver_version) {
  if (driver_version == 0) return "no NVIDIA driver was found. In a container, start it with `--gpus all`";
  if (driver_version / 1000 < CUDART_VERSION / 1000) return old_driver(driver_version);
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return "";
  cudaGetLastError();
  if (status == cudaSuccess || status == cudaErrorNoDevice)
    return "the NVIDIA driver shows no GPU. Check CUDA_VISIBLE_DEVICES";
  return fmt::format("CUDA does not start: {}. Check that nvidia-smi works", cudaGetErrorString(status));
}

}  // namespace

DriverStatus driver_status() {
  int version = 0;
  if (cudaDriverGetVersion(&version) != cudaSuccess) version = 0;
  return {CUDART_VERSION, version, problem_with(version)};
}
#else
DriverStatus driver_status() {
  return {.problem = "this is a CPU-only build of Welter: rebuild it with nvcc on the PATH"};
}
#endif

}  // namespace welter
