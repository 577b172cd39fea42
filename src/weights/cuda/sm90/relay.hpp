// When a launch takes the relay kernel, and with which rings. docs/internals/kernels.md explains that kernel.
#pragma once

#include "weights/cuda/gemm/arguments.hpp"

namespace welter::cuda {

inline constexpr int kRelayWarpgroups = 3;

/// With a wider tile, handing the accumulator on takes as long as the relay saves.
inline constexpr int kMostRelayTokens = 32;

/// The depth of both rings, in column tiles. With fewer than one for each warpgroup, a warpgroup could take a barrier's
/// earlier phase for the one that it waits for.
inline constexpr int kRelayStages = 2 * kRelayWarpgroups;

/// A relay pays in a plain product whose every block would be one warpgroup with an SM to itself, and with a long way
/// to go. `layout` is the one that the kernel multiplies from.
inline bool takes_relay(Layout layout, const Schedule& schedule, const Partition& partition, const GpuProperties& gpu) {
  constexpr int kLeastSteps = 8 * layout::kTileSteps;
  return layout::with_code(layout, []<class Code>(Code /*code*/) { return Code::kRanked; }) &&
         schedule.tile_tokens <= kMostRelayTokens && schedule.blocks == 0 && !schedule.adds_in_workspace &&
         partition.consumers == 1 && partition.split <= 2 && partition.part_steps >= kLeastSteps &&
         partition.items() * partition.split <= gpu.multiprocessors;
}

/// The plain kernel's shared memory, with the relay's rings and then room for an accumulator.
inline SharedOffsets relay_offsets(SharedOffsets shared, int tile_tokens) {
  shared.stages = kRelayStages;
  shared.activation_stages = kRelayStages * layout::kTileSteps;
  shared.weights = shared.activations + shared.activation_stages * tile_tokens * kTokenStepBytes;
  shared.total_bytes =
      shared.weights + shared.stages * shared.stage_bytes + layout::kTileRows * tile_tokens * int{sizeof(float)};
  return shared;
}

}  // namespace welter::cuda
