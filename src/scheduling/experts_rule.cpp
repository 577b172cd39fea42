#include "scheduling/experts_rule.hpp"

#include <algorithm>

#include "scheduling/fused_plan.hpp"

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
  schedule.stages = is_wide ? 4 : 3;
  schedule.activation_stages = 4;
  const int items = plan_fused(experts, tokens, groups, schedule).partition.items();
  const int column_tiles = layout::geometry_of(experts).column_tiles();
  if (!is_wide && 2 * items <= gpu.multiprocessors) {
    schedule.split =
        std::clamp(gpu.multiprocessors / items, 1, std::max(std::min({4, gpu.largest_cluster, column_tiles / 4}), 1));
  }
  if (schedule.split == 1) schedule.blocks = gpu.multiprocessors * (is_wide ? 1 : 2);
  while (schedule.stages > 2 && objection_to(experts, schedule, gpu)) --schedule.stages;
  return schedule;
}

}  // namespace welter
