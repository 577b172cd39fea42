#include "weights/schedule/schedule_rule.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <tuple>

#include "weights/schedule/cost_model.hpp"
#include "weights/schedule/experts_rule.hpp"
#include "weights/schedule/fused_plan.hpp"

namespace welter {
namespace {

using namespace layout;

/// The mma kernel decodes each weight again for every 64 tokens. Past this, decoding once for cuBLAS is faster.
constexpr std::int64_t kMostMmaTokens = 128;

/// The Hopper kernel decodes again for every tile of tokens. Past this, `huffman`'s look-ups cost more than transcoding
/// once.
constexpr std::int64_t kMostHuffmanTokens = 4096;

constexpr std::size_t kBestCandidates = 12;

/// Tokens are cut into more than this many tiles only if those are at least this wide.
constexpr std::int64_t kMostTiles = 6;
constexpr std::int64_t kLeastWideTokens = 64;

Kernel native_kernel(const GpuProperties& gpu) { return gpu.compute_capability == 90 ? Kernel::wgmma : Kernel::mma; }

Pipeline fastest_pipeline(Layout layout, std::int64_t tokens, Kernel kernel) {
  if (kernel == Kernel::mma && tokens > kMostMmaTokens) return Pipeline::full_decode;
  return layout == Layout::huffman && tokens > kMostHuffmanTokens ? Pipeline::palette_transcode : Pipeline::direct;
}

struct Problem {
  const MatrixInfo& matrix;
  std::int64_t tokens;
  const GpuProperties& gpu;
  int groups = 0;  // 0 for a plain product. Only the mma kernel's grouped products are ranked.
  int parts = 0;   // If not 0, in_features must be added up in this many parts.
};

/// For each number of tiles, the narrowest that hold the tokens. A small matrix fills the GPU only with many tiles.
std::vector<int> tile_widths(const Problem& problem, Layout layout, Kernel kernel) {
  // Routing is uneven, so an expert's tile should hold twice its average.
  const std::int64_t tokens =
      problem.groups > 1 ? ceil_div<std::int64_t>(2 * problem.tokens, problem.groups) : problem.tokens;
  const cuda::WgmmaWidths widths = cuda::wgmma_widths(layout);
  const auto has = [&](int width) { return kernel == Kernel::wgmma ? widths.has(width) : cuda::has_mma_width(width); };
  const std::int64_t least =
      tokens <= 32 ? tokens : std::min(tokens / kMostTiles, kernel == Kernel::wgmma ? kLeastWideTokens : 16);
  std::vector<int> found;
  for (int width = cuda::kMinTileTokens; width <= cuda::kMaxWgmmaTokens; width += cuda::kMinTileTokens) {
    if (!has(width) || width < least) continue;
    if (found.empty() || ceil_div<std::int64_t>(tokens, width) < ceil_div<std::int64_t>(tokens, found.back())) {
      found.push_back(width);
    }
  }
  return found;
}

/// Calls `visit` with each sensible depth of the rings of `schedule`.
template <class Visit>
void for_rings(const Problem& problem, Schedule schedule, const Visit& visit) {
  const bool is_wide = cuda::is_wide(schedule.tile_tokens);
  for (const int stages : {2, 3, 4, 6}) {
    schedule.stages = stages;
    if (schedule.kernel == Kernel::wgmma) {
      // A wide tile takes what memory is left, but a ring of under four steps is a last resort.
      const int least = stages <= 3 ? 3 : 4;
      schedule.activation_stages = is_wide ? std::min(2 * stages, 8) : schedule.tile_tokens <= 32 || stages > 3 ? 6 : 4;
      while (schedule.activation_stages > least && objection_to(problem.matrix, schedule, problem.gpu)) {
        --schedule.activation_stages;
      }
    }
    if (objection_to(problem.matrix, schedule, problem.gpu)) return;
    visit(schedule);
  }
}

/// Calls `visit` with each way to share out the tiles of `schedule` among blocks, unless it is pointless.
template <class Visit>
void for_partitions(const Problem& problem, Schedule schedule, const Visit& visit) {
  const int multiprocessors = problem.gpu.multiprocessors;
  const auto plan = [&] { return plan_fused(problem.matrix, problem.tokens, problem.groups, schedule); };
  const FusedPlan plain = plan();
  const std::int64_t items = plain.partition.items();
  const int room = multiprocessors * resident_blocks(problem.matrix, plain, schedule, problem.gpu);

  // A grouped product has no workspace, which rules out the mma kernel's split.
  const bool wgmma = schedule.kernel == Kernel::wgmma;
  const int most_split = problem.groups == 0 ? cuda::kMaxSplit : 1;
  for (schedule.split = 1; schedule.split <= most_split; ++schedule.split) {
    const bool has_room = schedule.split == 1 || items * schedule.split <= 2 * room;
    if (problem.parts == 0 ? has_room : schedule.split == problem.parts) visit(schedule);
  }
  if (!wgmma || problem.parts > 1) return;
  for (schedule.blocks = multiprocessors; schedule.blocks <= std::min(room, 2 * multiprocessors);
       schedule.blocks *= 2) {
    for (const bool multicast : {false, true}) {
      if (multicast && !cuda::is_wide(schedule.tile_tokens)) continue;
      schedule.multicast = multicast;
      schedule.split = 1;
      if (multicast || items > schedule.blocks) visit(schedule);
      schedule.split = kStreamK;
      if (problem.parts == 0 || plan().partition.chained) visit(schedule);
    }
  }
}

/// Every sensible schedule of a pipeline and a kernel, the likely fastest first.
std::vector<Schedule> ranked_schedules(const Problem& problem, Pipeline pipeline, Kernel kernel) {
  std::multimap<double, Schedule> ranked;
  const auto consider = [&](const Schedule& schedule) {
    if (objection_to(problem.matrix, schedule, problem.gpu)) return;
    ranked.emplace(estimated_microseconds(problem.matrix, problem.tokens, problem.groups, schedule, problem.gpu),
                   schedule);
  };
  for (const int tile_tokens : tile_widths(problem, multiplied_layout(problem.matrix.layout, pipeline), kernel)) {
    for (int consumers = 1; consumers <= cuda::kMaxConsumers; ++consumers) {
      for_rings(problem, {pipeline, kernel, tile_tokens, consumers * kTileRows},
                [&](const Schedule& schedule) { for_partitions(problem, schedule, consider); });
    }
  }
  std::vector<Schedule> schedules;
  for (const auto& [microseconds, schedule] : ranked) schedules.push_back(schedule);
  return schedules;
}

std::int64_t leading_bits(std::int64_t value, int bits) {
  const int dropped = std::max(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(value))) - bits, 0);
  return value >> dropped << dropped;
}

}  // namespace

MatrixInfo representative(MatrixInfo matrix) {
  matrix.max_tile_bytes = slot_filling_bytes(matrix);
  // Only the estimate of time reads these.
  matrix.packed_bytes = leading_bits(matrix.packed_bytes, 8);
  matrix.patches = leading_bits(matrix.patches, 1);
  matrix.verbatim_tiles = leading_bits(matrix.verbatim_tiles, 1);
  return matrix;
}

std::int64_t representative(std::int64_t tokens) {
  // From there on only the number of tiles counts, and every width is a multiple of the least.
  return tokens < kMostTiles * kLeastWideTokens ? tokens : round_up<std::int64_t>(tokens, cuda::kMinTileTokens);
}

Schedule best_schedule(const MatrixInfo& matrix, std::int64_t tokens, const GpuProperties& gpu) {
  Pipeline pipeline = fastest_pipeline(matrix.layout, tokens, native_kernel(gpu));
  // In practice only an output head is this large, and there the memory matters more than the last of the speed.
  if (scratch_bytes(matrix, pipeline) > kMostScratchBytes) pipeline = Pipeline::direct;
  if (pipeline == Pipeline::full_decode) return {.pipeline = pipeline};
  return ranked_schedules({matrix, std::max<std::int64_t>(tokens, 1), gpu}, pipeline, native_kernel(gpu)).at(0);
}

std::optional<Schedule> best_schedule_in_parts(const MatrixInfo& matrix, std::int64_t tokens, int parts,
                                               const GpuProperties& gpu) {
  const std::vector ranked = ranked_schedules({matrix, std::max<std::int64_t>(tokens, 1), gpu, 0, parts},
                                              Pipeline::direct, native_kernel(gpu));
  return ranked.empty() ? std::nullopt : std::optional(ranked.front());
}

std::vector<Schedule> promising_schedules(const MatrixInfo& matrix, std::int64_t tokens, const GpuProperties& gpu) {
  const Problem problem{matrix, std::max<std::int64_t>(tokens, 1), gpu};
  std::vector schedules{best_schedule(matrix, tokens, gpu)};
  const auto add = [&](const Schedule& schedule) {
    if (std::ranges::find(schedules, schedule) == schedules.end()) schedules.push_back(schedule);
  };
  const auto add_first = [&](const std::vector<Schedule>& ranked, std::size_t count) {
    std::for_each_n(ranked.begin(), std::min(ranked.size(), count), add);
  };

  const std::vector<Schedule> direct = ranked_schedules(problem, Pipeline::direct, native_kernel(gpu));
  add_first(direct, kBestCandidates);
  // The estimates are least sure between the ways to split.
  for (int split = kStreamK; split <= cuda::kMaxSplit; ++split) {
    if (const auto best = std::ranges::find(direct, split, &Schedule::split); best != direct.end()) add(*best);
  }
  if (tokens <= kMostMmaTokens) add_first(ranked_schedules(problem, Pipeline::direct, Kernel::mma), 4);
  for (const Pipeline pipeline : {Pipeline::palette_transcode, Pipeline::exponent_decode}) {
    if (pipeline_applies(matrix.layout, pipeline))
      add_first(ranked_schedules(problem, pipeline, native_kernel(gpu)), 2);
  }
  add({.pipeline = Pipeline::full_decode});
  return schedules;
}

Schedule grouped_schedule(const MatrixInfo& experts, std::int64_t tokens, int groups, const GpuProperties& gpu) {
  if (native_kernel(gpu) == Kernel::wgmma) return hopper_experts_schedule(experts, tokens, groups, gpu);
  // Callers cannot keep this schedule as they keep others, and ranking takes longer than a launch.
  constexpr std::size_t kMostRemembered = 4096;
  const auto key = std::tuple(experts.layout, experts.max_tile_bytes, experts.out_features, experts.in_features,
                              experts.packed_bytes, experts.table_bytes, tokens, groups, gpu.name);
  thread_local std::map<std::remove_const_t<decltype(key)>, Schedule> remembered;
  if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  if (remembered.size() == kMostRemembered) remembered.clear();
  const Schedule best = ranked_schedules({experts, tokens, gpu, groups}, Pipeline::direct, native_kernel(gpu)).at(0);
  return remembered[key] = best;
}

}  // namespace welter
