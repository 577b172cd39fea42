// When a launch takes the relay kernel, and with which rings. docs/internals/kernels.md explains that kernel.
#pragma once

#include <optional>

#include "weights/cuda/gemm/arguments.hpp"

namespace welter::cuda {

/// A block's work is cut into *turns* of a few column tiles, which its consumer warpgroups take in rotation.
struct Relay {
  int warpgroups;
  int turn_tiles;
  /// The depth of both rings, in column tiles. It is at least one turn for each warpgroup. Otherwise a warpgroup could
  /// take a barrier's earlier phase for the one that it waits for.
  int stages;

  /// The larger the accumulator, the longer it takes to hand on, so the longer a turn.
  static constexpr Relay of(int tile_tokens) { return tile_tokens <= 32 ? Relay{3, 1, 8} : Relay{2, 2, 6}; }
};

/// Returns the shared memory of the relay kernel, or nothing if the plain kernel suits this launch. A relay pays where
/// every block would be one warpgroup with an SM to itself, and with a long way to go.
inline std::optional<SharedOffsets> relay_offsets(const GemmArguments& arguments, const Schedule& schedule,
                                                  const GpuProperties& gpu) {
  constexpr int kLeastSteps = 8 * layout::kTileSteps;
  const Partition& partition = arguments.partition;
  const bool is_ranked = layout::with_code(arguments.matrix.layout, []<class Code>(Code) { return Code::kRanked; });
  if (!is_ranked || arguments.groups.token_ends != nullptr || is_wide(schedule.tile_tokens) || schedule.blocks != 0 ||
      partition.consumers > 1 || partition.split > 2 || partition.part_steps < kLeastSteps ||
      partition.items() * partition.split > gpu.multiprocessors) {
    return std::nullopt;
  }
  SharedOffsets shared = arguments.shared;
  shared.stages = Relay::of(schedule.tile_tokens).stages;
  shared.activation_stages = shared.stages * layout::kTileSteps;
  shared.weights = shared.activations + shared.activation_stages * schedule.tile_tokens * kTokenStepBytes;
  const int accumulator_bytes = layout::kTileRows * schedule.tile_tokens * int{sizeof(float)};
  shared.total_bytes = shared.weights + shared.stages * shared.stage_bytes + accumulator_bytes;
  return shared.total_bytes <= gpu.shared_bytes_per_block ? std::optional(shared) : std::nullopt;
}

}  // namespace welter::cuda
