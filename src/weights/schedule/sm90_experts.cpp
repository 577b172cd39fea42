#include "weights/schedule/sm90_experts.hpp"

#include <algorithm>
#include <cmath>

#include "weights/cuda/sm90/widths.hpp"
#include "weights/schedule/launch_config.hpp"

namespace welter {
namespace {

using namespace layout;

/// Makes the rings shallower until they fit, and returns false if they never do.
bool fit_rings(const GemmProblem& problem, Schedule& schedule) {
  while (objection_to(problem.matrix, schedule, problem.gpu)) {
    if (schedule.activation_stages > 4) {
      --schedule.activation_stages;
    } else if (schedule.stages > 2) {
      --schedule.stages;
    } else {
      return false;
    }
  }
  return true;
}

/// Estimates the time if the routing gives tokens to this many experts, in this many tiles. The constants were fitted
/// on an H200.
double microseconds_for(const GemmProblem& problem, const Schedule& schedule, double used_experts, double token_tiles) {
  const auto& [experts, tokens, gpu, groups, parts] = problem;
  const int consumers = schedule.tile_rows / kTileRows;
  // A wide tile multiplies only as many tokens as it has, in steps.
  const double filled = std::max(static_cast<double>(tokens) / token_tiles + cuda::kExpertWidthStep / 2.0, 64.0);
  const double outputs = consumers * std::min<double>(schedule.tile_tokens, filled);
  const double decoding = (0.27 + consumers * 0.045) * (experts.layout == Layout::huffman ? 1.7 : 1);
  const double item = geometry_of(experts).column_tiles() * (decoding + outputs * 0.0018) + 2.7 + outputs * 0.0023;

  const auto row_blocks =
      static_cast<double>(ceil_div<std::int64_t>(experts.out_features / groups, schedule.tile_rows));
  const double items_on_an_sm = token_tiles * row_blocks / gpu.multiprocessors;
  const double rounds = std::ceil(items_on_an_sm);
  const double computing = rounds * item * 1980 / gpu.clock_megahertz;
  // In a last round that leaves SMs idle, the others cannot use all the bandwidth.
  const double bytes = static_cast<double>(experts.packed_bytes) * used_experts / groups;
  const double memory = bytes / (gpu.memory_gigabytes_per_second * 925.0) * (0.72 + 0.28 * rounds / items_on_an_sm);
  return std::sqrt(std::hypot(computing * computing, memory * memory));
}

/// Only the GPU knows the routing. So this adds the times for two routings: an even one, and one whose experts' counts
/// have a geometric distribution.
double cost_of(const GemmProblem& problem, const Schedule& schedule) {
  const auto tokens = static_cast<double>(problem.tokens);
  const double average = tokens / problem.groups;
  const double even_experts = std::min<double>(tokens, problem.groups);
  const double even_tiles = even_experts * std::ceil((average + std::sqrt(average)) / schedule.tile_tokens);
  const double has_more = average / (1 + average);
  const double uneven_experts = problem.groups * has_more;
  const double uneven_tiles = std::ceil(uneven_experts / (1 - std::pow(has_more, schedule.tile_tokens)));
  return microseconds_for(problem, schedule, even_experts, even_tiles) +
         microseconds_for(problem, schedule, uneven_experts, uneven_tiles);
}

/// Split-K pays only for a few small experts, which would leave many SMs idle.
std::optional<Schedule> split_schedule(const GemmProblem& problem) {
  constexpr int kNarrowest = 16;
  constexpr int kMostParts = 4;
  constexpr int kLeastPartTiles = 4;
  if (problem.parts == 1 || problem.tokens > kNarrowest) return std::nullopt;
  Schedule schedule{
      .tile_tokens = kNarrowest, .tile_rows = 2 * kTileRows, .stages = 3, .activation_stages = 4, .pdl = true};
  const int items = configure_launch(problem.matrix, problem.tokens, problem.groups, schedule).partition.items();
  const int long_parts = geometry_of(problem.matrix).column_tiles() / kLeastPartTiles;
  schedule.split = std::min({problem.gpu.multiprocessors / items, long_parts, kMostParts, problem.gpu.largest_cluster});
  return schedule.split > 1 && fit_rings(problem, schedule) ? std::optional(schedule) : std::nullopt;
}

}  // namespace

std::vector<Schedule> experts_schedules(const GemmProblem& problem) {
  std::vector<Schedule> schedules;
  for (int width = 16; width <= cuda::kWideExpertTokens; width *= 2) {
    if (!cuda::has_expert_width(problem.matrix.layout, width)) continue;
    for (int consumers = cuda::is_wide(width) ? 2 : 1; consumers <= cuda::most_expert_consumers(width); ++consumers) {
      // Each SM has one block, which must keep about eight tiles of weights in flight.
      Schedule schedule{.tile_tokens = width,
                        .tile_rows = consumers * kTileRows,
                        .stages = cuda::is_wide(width) ? 3 : std::max(8 / consumers, 3),
                        .activation_stages = 8,
                        .blocks = problem.gpu.multiprocessors,
                        .pdl = true};
      if (fit_rings(problem, schedule)) schedules.push_back(schedule);
    }
  }
  return schedules;
}

Schedule best_experts_schedule(const GemmProblem& problem) {
  if (const std::optional split = split_schedule(problem)) return *split;
  std::vector schedules = experts_schedules(problem);
  std::erase_if(schedules, [&](const Schedule& schedule) {
    return schedule.tile_tokens > std::max<std::int64_t>(2 * problem.tokens - 1, 16);
  });
  return std::ranges::min(schedules, {}, [&](const Schedule& schedule) { return cost_of(problem, schedule); });
}

}  // namespace welter
