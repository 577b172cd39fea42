#include "weights/schedule/rule.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <tuple>

#include "weights/schedule/launch_config.hpp"

namespace welter {
namespace {

using namespace layout;

constexpr std::size_t kBestCandidates = 12;
constexpr std::size_t kMostKernelBytes = std::size_t{32} << 20;

/// Tokens are cut into more than this many tiles only if those are as wide as `narrowest_of_many_tiles`.
constexpr std::int64_t kMostTiles = 6;

/// For each number of tiles, returns the narrowest width that holds the tokens. A small matrix fills the GPU only with
/// many tiles.
std::vector<int> tile_widths(const GemmProblem& problem, Layout layout, const Generation& generation) {
  // Routing is uneven, so an expert's tile should hold twice its average.
  const std::int64_t tokens =
      problem.groups > 1 ? ceil_div<std::int64_t>(2 * problem.tokens, problem.groups) : problem.tokens;
  const std::int64_t least =
      tokens <= 32 ? tokens : std::min<std::int64_t>(tokens / kMostTiles, generation.traits.narrowest_of_many_tiles);
  std::vector<int> found;
  for (int width = cuda::kMinTileTokens; width <= cuda::kMaxTileTokens; width += cuda::kMinTileTokens) {
    if (!generation.has_tile_width(layout, width) || width < least) continue;
    if (problem.groups > 0 && cuda::is_wide(width) && width % cuda::kExpertWidthStep != 0) continue;
    if (found.empty() || ceil_div<std::int64_t>(tokens, width) < ceil_div<std::int64_t>(tokens, found.back())) {
      found.push_back(width);
    }
  }
  return found;
}

/// Calls `visit` with `schedule` at each sensible depth of its rings.
template <class Visit>
void for_rings(const GemmProblem& problem, Schedule schedule, const Visit& visit) {
  for (const int stages : generation_of(schedule.kernel).traits.sensible_stages) {
    schedule.stages = stages;
    schedule.activation_stages =
        generation_of(schedule.kernel).activation_stages(problem.matrix, schedule, problem.gpu);
    if (objection_to(problem.matrix, schedule, problem.gpu)) return;
    visit(schedule);
  }
}

/// Calls `visit` with each useful way to divide the work of `schedule` among blocks.
template <class Visit>
void for_partitions(const GemmProblem& problem, Schedule schedule, const Visit& visit) {
  const int multiprocessors = problem.gpu.multiprocessors;
  const auto config = [&] { return configure_launch(problem.matrix, problem.tokens, problem.groups, schedule); };
  const LaunchConfig plain = config();
  const std::int64_t items = plain.partition.items();
  const int room = multiprocessors * resident_blocks(problem.matrix, plain, schedule, problem.gpu);

  // A grouped GEMM has no workspace in which to add up a split-K.
  const int most_split = problem.groups == 0 ? std::max(cuda::kMaxSplit, problem.parts) : 1;
  for (schedule.split = 1; schedule.split <= most_split; ++schedule.split) {
    const bool has_room =
        schedule.split == 1 || (items * schedule.split <= 2 * room && config().workspace_bytes() <= kMostKernelBytes);
    if (problem.parts == 0 ? has_room : schedule.split == problem.parts) visit(schedule);
  }
  const Generation::Traits& traits = generation_of(schedule.kernel).traits;
  // Clusters of over two blocks leave some SMs idle, or crowd others.
  if (traits.has_clusters && problem.groups == 0 && problem.parts > 2) {
    schedule.split = problem.parts;
    schedule.adds_in_workspace = true;
    if (config().workspace_bytes() <= kMostKernelBytes) visit(schedule);
  }
  if (problem.parts > 1) return;
  const int most_blocks = std::min(room, traits.most_persistent_on_an_sm * multiprocessors);
  for (schedule.blocks = multiprocessors; schedule.blocks <= most_blocks; schedule.blocks += multiprocessors) {
    for (const bool multicast : {false, true}) {
      if (multicast && !(traits.has_clusters && cuda::is_wide(schedule.tile_tokens))) continue;
      schedule.multicast = multicast;
      schedule.split = 1;
      if (multicast || items > schedule.blocks) visit(schedule);
      schedule.split = kStreamK;
      if (problem.groups == 0 && (problem.parts == 0 || config().partition.chained)) visit(schedule);
    }
  }
}

std::int64_t leading_bits(std::int64_t value, int bits) {
  const int dropped = std::max(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(value))) - bits, 0);
  return value >> dropped << dropped;
}

}  // namespace

std::vector<Schedule> ranked_schedules(const GemmProblem& problem, Pipeline pipeline, const Generation& generation) {
  std::multimap<double, Schedule> ranked;
  const auto consider = [&](const Schedule& schedule) {
    if (objection_to(problem.matrix, schedule, problem.gpu)) return;
    ranked.emplace(generation.estimated_microseconds(problem, schedule), schedule);
  };
  for (const int tile_tokens : tile_widths(problem, multiplied_layout(problem.matrix.layout, pipeline), generation)) {
    for (int consumers = 1; consumers <= cuda::kMaxConsumers; ++consumers) {
      for_rings(problem, {pipeline, generation.traits.kernel, tile_tokens, consumers * kTileRows},
                [&](const Schedule& schedule) { for_partitions(problem, schedule, consider); });
    }
  }
  std::vector<Schedule> schedules;
  for (const auto& [microseconds, schedule] : ranked) schedules.push_back(schedule);
  return schedules;
}

MatrixInfo representative(MatrixInfo matrix) {
  matrix.max_tile_bytes = stage_filling_bytes(matrix);
  // Only the estimate of time reads these.
  matrix.packed_bytes = leading_bits(matrix.packed_bytes, 8);
  matrix.patches = leading_bits(matrix.patches, 1);
  matrix.verbatim_tiles = leading_bits(matrix.verbatim_tiles, 1);
  return matrix;
}

std::int64_t representative(std::int64_t tokens) {
  int narrowest = 0;
  for (const Generation* generation : all_generations()) {
    narrowest = std::max(narrowest, generation->traits.narrowest_of_many_tiles);
  }
  // From this many tokens on, only the number of tiles counts, and every width is a multiple of the smallest.
  return tokens < kMostTiles * narrowest ? tokens : round_up<std::int64_t>(tokens, cuda::kMinTileTokens);
}

Schedule best_schedule(const MatrixInfo& matrix, std::int64_t tokens, const GpuProperties& gpu) {
  Pipeline pipeline = generation_of(gpu).fastest_pipeline(matrix.layout, tokens);
  // In practice only an output head is this large, and there the memory matters more than the last of the speed.
  if (scratch_bytes(matrix, pipeline) > kMostScratchBytes) pipeline = Pipeline::direct;
  if (pipeline == Pipeline::full_decode) return {.pipeline = pipeline};
  return ranked_schedules({matrix, std::max<std::int64_t>(tokens, 1), gpu}, pipeline, generation_of(gpu)).at(0);
}

Schedule best_grouped_schedule(const GemmProblem& problem, const Generation& generation) {
  constexpr std::size_t kMostRemembered = 4096;
  const MatrixInfo& experts = problem.matrix;
  const auto key = std::tuple(experts.layout, experts.max_tile_bytes, experts.out_features, experts.in_features,
                              experts.packed_bytes, experts.table_bytes, problem.tokens, problem.groups, problem.parts,
                              generation.traits.kernel, problem.gpu.name);
  thread_local std::map<std::remove_const_t<decltype(key)>, Schedule> remembered;
  if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  if (remembered.size() == kMostRemembered) remembered.clear();
  const Schedule best = generation.grouped_schedule(problem);
  return remembered[key] = best;
}

std::optional<Schedule> best_schedule_in_parts(const MatrixInfo& matrix, std::int64_t tokens, int parts,
                                               const GpuProperties& gpu) {
  const std::vector ranked = ranked_schedules({matrix, std::max<std::int64_t>(tokens, 1), gpu, 0, parts},
                                              Pipeline::direct, generation_of(gpu));
  return ranked.empty() ? std::nullopt : std::optional(ranked.front());
}

std::vector<Schedule> promising_schedules(const MatrixInfo& matrix, std::int64_t tokens, const GpuProperties& gpu) {
  const GemmProblem problem{matrix, std::max<std::int64_t>(tokens, 1), gpu};
  std::vector schedules{best_schedule(matrix, tokens, gpu)};
  const auto add = [&](const Schedule& schedule) {
    if (std::ranges::find(schedules, schedule) == schedules.end()) schedules.push_back(schedule);
  };
  const auto add_first = [&](const std::vector<Schedule>& ranked, std::size_t count) {
    std::for_each_n(ranked.begin(), std::min(ranked.size(), count), add);
  };

  const std::vector<Schedule> direct = ranked_schedules(problem, Pipeline::direct, generation_of(gpu));
  add_first(direct, kBestCandidates);
  // The estimates are least reliable when they compare splits, so the best schedule of each split is included.
  for (int split = kStreamK; split <= cuda::kMaxSplit; ++split) {
    if (const auto best = std::ranges::find(direct, split, &Schedule::split); best != direct.end()) add(*best);
  }
  // A GPU may run other generations' kernels too.
  for (const Generation* generation : all_generations()) {
    if (!generation->objection_to_gpu(gpu) && generation->fastest_pipeline(matrix.layout, tokens) == Pipeline::direct) {
      add_first(ranked_schedules(problem, Pipeline::direct, *generation), 4);
    }
  }
  for (const Pipeline pipeline : {Pipeline::palette_transcode, Pipeline::exponent_decode}) {
    if (pipeline_applies(matrix.layout, pipeline))
      add_first(ranked_schedules(problem, pipeline, generation_of(gpu)), 2);
  }
  add({.pipeline = Pipeline::full_decode});
  return schedules;
}

std::vector<Schedule> kernel_schedules(const GemmProblem& problem, const Generation& generation) {
  constexpr std::size_t kBest = 6;
  constexpr std::size_t kMost = 20;
  std::vector<Schedule> schedules;
  std::set<std::tuple<int, int, int, bool>> kinds;
  for (const Schedule& schedule : ranked_schedules(problem, Pipeline::direct, generation)) {
    const bool is_new =
        kinds.emplace(schedule.tile_tokens, schedule.tile_rows, schedule.stages, schedule.split == kStreamK).second;
    if (schedules.size() < (is_new ? kMost : kBest)) schedules.push_back(schedule);
  }
  if (pipeline_applies(problem.matrix.layout, Pipeline::palette_transcode)) {
    const std::vector transcoding = ranked_schedules(problem, Pipeline::palette_transcode, generation);
    if (!transcoding.empty()) schedules.push_back(transcoding.front());
  }
  return schedules;
}

}  // namespace welter
