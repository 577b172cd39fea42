// WELTER_GPU_ISA makes a GPU stand in for an older one, so that the older one's code can be tested and timed on it.
#pragma once

#include <string_view>

#include "welter/device.hpp"

namespace welter {

/// The driver keeps this much of an SM's shared memory for each block.
inline constexpr int kReservedSharedBytes = 1024;

/// The properties of `real` when it is held to `isa`, which is "sm_80", "sm_86" or "sm_89". They have a name of their
/// own, so that plans for the two are kept apart. An empty `isa`, or the GPU's own, changes nothing. Throws if the GPU
/// lacks something that the older one has.
GpuProperties held_to(const GpuProperties& real, std::string_view isa);

/// The shared memory that a block of `bytes` must ask for, so that an SM of `real` takes no more such blocks than one
/// of `held` would. Throws if `held` would take none.
int stand_in_shared_bytes(const GpuProperties& real, const GpuProperties& held, int bytes);

/// What the driver reports. `gpu_properties` gives the same, but held to WELTER_GPU_ISA.
const GpuProperties& real_gpu_properties(Device device);

}  // namespace welter
