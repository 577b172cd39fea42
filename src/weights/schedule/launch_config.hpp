// From a schedule to what a fused kernel needs: the partition of its work and the use of its shared memory.
#pragma once

#include "weights/cuda/gemm/arguments.hpp"
#include "weights/schedule/generation.hpp"
#include "weights/schedule/schedule.hpp"

namespace welter {

struct LaunchConfig {
  cuda::Partition partition;
  cuda::SharedOffsets shared;
  std::size_t partial_bytes = 0;  ///< The workspace for partial sums.
  std::size_t flag_bytes = 0;     ///< The workspace for the flags of the partial sums, which follow them.

  [[nodiscard]] std::size_t workspace_bytes() const { return partial_bytes + flag_bytes; }
};

/// Why no GPU can run the schedule's fused kernel on a matrix of this layout and shape, if none can.
Objection objection_to(const MatrixInfo& matrix, const Schedule& schedule);

/// Why this GPU cannot run the schedule's fused kernel on this matrix, if it cannot.
Objection objection_to(const MatrixInfo& matrix, const Schedule& schedule, const GpuProperties& gpu);

/// There must be no objection to the schedule, except perhaps to its shared memory. `groups` is 0 for a plain product.
LaunchConfig configure_launch(const MatrixInfo& matrix, std::int64_t tokens, int groups, const Schedule& schedule);

/// The largest `max_tile_bytes` that takes no more shared memory than this matrix's own.
int stage_filling_bytes(const MatrixInfo& matrix);

/// How many blocks of the launch an SM holds at once.
int resident_blocks(const MatrixInfo& matrix, const LaunchConfig& config, const Schedule& schedule,
                    const GpuProperties& gpu);

}  // namespace welter
