// The fused GEMM for Hopper, as the host sees it. Nothing but `block_threads` may be called in a CPU-only build.
#pragma once

#include "weights/cuda/gemm/arguments.hpp"
#include "weights/cuda/sm90/widths.hpp"

namespace welter::cuda::sm90 {

/// The largest cluster that any Hopper GPU runs. Only following another library's order takes more than `kMaxSplit`.
inline constexpr int kLargestCluster = 16;

/// The loaders are one whole warpgroup, so that they can hand their registers to the consumers.
constexpr int block_threads(int consumers) { return (consumers + 1) * layout::kTileThreads; }

/// Every token of x must start on a 16-byte boundary.
void launch_gemm(GemmArguments arguments, const Schedule& schedule, const Queue& queue);

/// The most blocks that one cluster can have, each on an SM of its own. A MIG slice, or a process that is limited to
/// some of the SMs, may have room for fewer than the whole GPU.
int largest_cluster(Device device);

}  // namespace welter::cuda::sm90
