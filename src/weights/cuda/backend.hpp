// Everything that the runtime asks of a GPU. Nothing here may be called in a CPU-only build.
#pragma once

#include "base/gpu.hpp"
#include "weights/cuda/gemm/arguments.hpp"
#include "weights/cuda/passes.hpp"
#include "weights/layout/backend.hpp"

namespace welter::cuda {

const layout::Backend& backend();

/// Launches the schedule's fused kernel. Every token of x starts on a 16-byte boundary.
void launch_fused(FusedArguments arguments, const Schedule& schedule, const Queue& queue);

/// The most blocks of the Hopper kernel that one cluster can have, each on an SM of its own. A MIG slice, or a job with
/// a share of the SMs, may have room for fewer than the whole GPU.
int largest_cluster(Device device);

void copy_rows(const RowMap& map, const Queue& queue);

/// Each two neighbouring values of `from`, which is aligned for that, become one.
void apply_swiglu(const RowMap& map, const Queue& queue);

}  // namespace welter::cuda
