#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "base/cuda/kernel_pointer.hpp"
#include "base/cuda/runtime.hpp"
#include "base/host_device.hpp"
#include "base/stand_in.hpp"

namespace welter::cuda {

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  bool clustered = false;  ///< The grid's x is a cluster.
  bool pdl = false;
};

/// Blocks for a kernel that strides over `pieces` of work, `per_block` at a time.
inline unsigned blocks_for(std::int64_t pieces, int per_block, std::int64_t most = 1 << 30) {
  return static_cast<unsigned>(std::min(ceil_div<std::int64_t>(pieces, per_block), most));
}

/// A GPU may run code that was compiled for an older one, in which `wait_for_previous_kernel` does not wait.
template <class... Parameters>
bool takes_pdl(KernelPointer<Parameters...> kernel, Device device) {
  const DeviceGuard guard(device);
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)), "reading a kernel's attributes");
  return attributes.ptxVersion >= 90 && gpu_properties(device).compute_capability >= 90;
}

/// The kernel alone decides the parameters' types, so arguments convert to them as in any call, or do not compile.
template <class... Parameters>
void launch(KernelPointer<Parameters...> typed_kernel, const LaunchShape& shape, const Queue& queue,
            const std::type_identity_t<Parameters>&... parameters) {
  const auto* kernel = reinterpret_cast<const void*>(typed_kernel);
  const DeviceGuard guard(queue.device);
  const GpuProperties& real = real_gpu_properties(queue.device);
  const int shared_bytes = stand_in_shared_bytes(real, gpu_properties(queue.device), shape.shared_bytes);
  if (shared_bytes > 0) {
    // Always the same limit, so that threads which launch one kernel at once cannot undercut each other.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, real.shared_bytes_per_block),
          "raising a kernel's shared memory");
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (shape.clustered) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {shape.grid.x, 1, 1};
  }
  if (shape.pdl) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{shape.grid,       dim3(shape.threads), static_cast<std::size_t>(shared_bytes),
                                  stream_of(queue), attributes.data(),   count};
  std::array<void*, sizeof...(Parameters)> pointers{const_cast<Parameters*>(&parameters)...};
  check(cudaLaunchKernelExC(&config, kernel, pointers.data()), "launching a kernel");
}

}  // namespace welter::cuda
