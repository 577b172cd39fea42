// The limits and heuristics of Hopper's wgmma kernels.
#include <algorithm>

#include "base/gpu.hpp"
#include "weights/cuda/sm90/gemm.hpp"
#include "weights/schedule/cost_model.hpp"
#include "weights/schedule/launch_config.hpp"
#include "weights/schedule/sm90_experts.hpp"

namespace welter {
namespace {

/// The kernel decodes the weights again for every tile of tokens. Past this many tokens, `huffman`'s table look-ups
/// cost more than transcoding once.
constexpr std::int64_t kMostHuffmanTokens = 4096;

class Sm90 final : public Generation {
 public:
  Sm90()
      : Generation({.kernel = Kernel::wgmma,
                    .has_clusters = true,
                    .has_activation_ring = true,
                    .narrowest_of_many_tiles = 64,
                    // These tiles differ in width. In a wider band, some blocks would always get the widest.
                    .wide_expert_band_tiles = 1}) {}

  [[nodiscard]] Objection objection_to_gpu(const GpuProperties& gpu) const override {
    if (gpu.compute_capability != 90) return "the wgmma kernel runs only on Hopper";
    return std::nullopt;
  }

  [[nodiscard]] Objection objection_to_schedule(Layout layout, const Schedule& schedule) const override {
    const cuda::WgmmaWidths widths = cuda::wgmma_widths(layout);
    if (!widths.has(schedule.tile_tokens)) {
      return "tile_tokens must be a power of two from 8 to 256, or another width that this layout's kernel has";
    }
    if (schedule.tile_rows > widths.most_consumers(schedule.tile_tokens) * layout::kTileRows) {
      return "the tile needs more registers than an SM has";
    }
    if (schedule.activation_stages < 2 || schedule.activation_stages > cuda::kMaxActivationStages) {
      return "activation_stages must be from 2 to 16";
    }
    return std::nullopt;
  }

  [[nodiscard]] bool has_tile_width(Layout layout, int tile_tokens) const override {
    return cuda::wgmma_widths(layout).has(tile_tokens);
  }

  [[nodiscard]] int block_threads(Layout /*layout*/, int consumers, int /*tile_tokens*/) const override {
    return cuda::sm90::block_threads(consumers);
  }

  [[nodiscard]] int registers(Layout layout, int tile_tokens) const override {
    return cuda::wgmma_widths(layout).registers(tile_tokens);
  }

  [[nodiscard]] double estimated_microseconds(const GemmProblem& problem, const Schedule& schedule) const override {
    return fitted_microseconds(problem, schedule);
  }

  [[nodiscard]] Pipeline fastest_pipeline(Layout resident, std::int64_t tokens) const override {
    return resident == Layout::huffman && tokens > kMostHuffmanTokens ? Pipeline::palette_transcode : Pipeline::direct;
  }

  /// The ring shrinks until it fits in shared memory, but fewer than four stages are a last resort.
  [[nodiscard]] int activation_stages(const MatrixInfo& matrix, Schedule schedule,
                                      const GpuProperties& gpu) const override {
    const int fewest = schedule.stages <= 3 ? 3 : 4;
    const int for_narrow_tile = schedule.tile_tokens <= 32 || schedule.stages > 3 ? 6 : 4;
    schedule.activation_stages =
        cuda::is_wide(schedule.tile_tokens) ? std::min(2 * schedule.stages, 8) : for_narrow_tile;
    while (schedule.activation_stages > fewest && objection_to(matrix, schedule, gpu)) --schedule.activation_stages;
    return schedule.activation_stages;
  }

  [[nodiscard]] Schedule grouped_schedule(const GemmProblem& problem) const override {
    return best_experts_schedule(problem);
  }

  [[nodiscard]] GpuProperties usable_properties(Device device) const override {
    GpuProperties gpu = gpu_properties(device);
    if constexpr (cuda::kBuilt) gpu.largest_cluster = cuda::sm90::largest_cluster(device);
    return gpu;
  }

  void launch(const cuda::GemmArguments& arguments, const Schedule& schedule, const Queue& queue) const override {
    if constexpr (cuda::kBuilt) cuda::sm90::launch_gemm(arguments, schedule, queue);
  }
};

}  // namespace

const Generation& sm90() {
  static const Sm90 generation;
  return generation;
}

}  // namespace welter
