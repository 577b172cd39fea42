// From a schedule to what the fused kernel needs: its partition of the work and its plan of shared memory.
#pragma once

#include <optional>
#include <string_view>

#include "weights/cuda/gemm/arguments.hpp"

namespace welter {

/// The layout whose code plane a pipeline's product reads. `full_decode` has none.
Layout multiplied_layout(Layout resident, Pipeline pipeline);

bool pipeline_applies(Layout resident, Pipeline pipeline);

struct FusedPlan {
  cuda::Partition partition;
  cuda::SharedPlan shared;
  std::size_t partial_bytes = 0;
  std::size_t flag_bytes = 0;

  [[nodiscard]] std::size_t workspace_bytes() const { return partial_bytes + flag_bytes; }
};

/// Why the GPU cannot run a schedule's fused kernel on this matrix, if it cannot.
std::optional<std::string_view> objection_to(const MatrixInfo& matrix, const Schedule& schedule,
                                             const GpuProperties& gpu);

/// The schedule must be free of objections, except perhaps to its shared memory. `groups` is 0 for a plain product.
FusedPlan plan_fused(const MatrixInfo& matrix, std::int64_t tokens, int groups, const Schedule& schedule);

/// The largest `max_tile_bytes` that takes no more shared memory than this matrix's own.
int slot_filling_bytes(const MatrixInfo& matrix);

/// How many of the plan's blocks an SM holds at once.
int resident_blocks(const MatrixInfo& matrix, const FusedPlan& plan, const Schedule& schedule,
                    const GpuProperties& gpu);

}  // namespace welter
