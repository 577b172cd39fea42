#include "weights/schedule/experts_rule.hpp"

#include <algorithm>

#include "weights/schedule/fused_plan.hpp"

namespace welter {
namespace {

/// Routing is uneven, so a narrow tile holds several times an expert's average.
int tile_tokens_for(std::int64_t tokens, int groups) {
  const std::int64_t busiest = std::min(tokens, ceil_div<std::int64_t>(4 * tokens, groups));
  return busiest <= 16 ? 16 : busiest <= 32 ? 32 : busiest <= 64 ? 64 : cuda::kWideExpertTokens;
}

}  // namespace

Schedule hopper_experts_schedule(const MatrixInfo& experts, std::int64_t tokens, int groups, const GpuProperties& gpu) {
  Schedule schedule{.tile_tokens = tile_tokens_for(tokens, groups), .tile_rows = 2 * layout::kTileRows, .pdl = true};
  const bool is_wide = cuda::is_wide(schedule.tile_tokens);
  schedule.stages = 3;
  schedule.activation_stages = 4;
  if (!is_wide) {
    // Only a few small experts leave so many SMs idle that cutting in_features pays.
    constexpr int kMostParts = 4;
    constexpr int kLeastPartTiles = 4;
    const int items = plan_fused(experts, tokens, groups, schedule).partition.items();
    const int long_parts = layout::geometry_of(experts).column_tiles() / kLeastPartTiles;
    schedule.split = std::max(std::min({gpu.multiprocessors / items, long_parts, kMostParts, gpu.largest_cluster}), 1);
  }
  // One block keeps up with an SM's share of memory, unless it has codewords to look up.
  const int blocks_on_an_sm = !is_wide && experts.layout == Layout::huffman ? 2 : 1;
  if (schedule.split == 1) schedule.blocks = gpu.multiprocessors * blocks_on_an_sm;
  while (schedule.stages > 2 && objection_to(experts, schedule, gpu)) --schedule.stages;
  return schedule;
}

}  // namespace welter
