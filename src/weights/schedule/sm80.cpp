// The limits and heuristics of the mma.sync kernel, which serves every GPU but Hopper.
#include <algorithm>

#include "base/gpu.hpp"
#include "weights/cuda/sm80/tile.hpp"
#include "weights/schedule/cost_model.hpp"
#include "weights/schedule/generation.hpp"
#include "weights/schedule/launch_config.hpp"
#include "weights/schedule/rule.hpp"

namespace welter {
namespace {

using namespace layout;
using cuda::sm80::MmaTile;

/// The kernel decodes the weights again for every tile of tokens. Past this many tokens, that costs more than decoding
/// once for cuBLAS. `huffman`'s table look-ups get there sooner.
constexpr std::int64_t kMostFusedTokens = 1024;
constexpr std::int64_t kMostHuffmanTokens = 448;

/// The depth of the rings is compiled in, so a schedule's `stages` changes nothing.
constexpr std::array kStages{1};

class Sm80 final : public Generation {
 public:
  Sm80()
      : Generation({.kernel = Kernel::mma,
                    .has_clusters = false,
                    .has_activation_ring = false,
                    .narrowest_of_many_tiles = 64,
                    .sensible_stages = kStages,
                    .most_persistent_on_an_sm = 4}) {}

  [[nodiscard]] Objection objection_to_gpu(const GpuProperties& gpu) const override {
    if (gpu.compute_capability < 80) return "the mma kernel needs sm_80 or later";
    return std::nullopt;
  }

  [[nodiscard]] Objection objection_to_schedule(Layout layout, const Schedule& schedule) const override {
    if (!has_tile_width(layout, schedule.tile_tokens)) {
      return "tile_tokens must be a power of two from 8 to 64, or another width that this layout's kernel has";
    }
    const MmaTile tile{layout, schedule.tile_tokens};
    if (cuda::is_wide(schedule.tile_tokens) && schedule.tile_rows != tile.most_consumers() * kTileRows) {
      return "a tile of 80 to 128 tokens has 256 rows, and a wider one 128";
    }
    return std::nullopt;
  }

  [[nodiscard]] bool has_tile_width(Layout layout, int tile_tokens) const override {
    return with_code(layout, [&]<class Code>(Code /*code*/) { return cuda::sm80::has_mma_tile<Code>(tile_tokens); });
  }

  [[nodiscard]] int block_threads(Layout layout, int consumers, int tile_tokens) const override {
    const MmaTile tile{layout, tile_tokens};
    return tile.running_consumers(consumers) * tile.consumer_threads();
  }

  [[nodiscard]] int registers(Layout layout, int tile_tokens) const override {
    return round_up(MmaTile{layout, tile_tokens}.registers(), 8);
  }

  /// A stage holds activations and planes, and the tails follow the stages. `consumer_bytes` is the room for one tail.
  [[nodiscard]] cuda::SharedOffsets shared_offsets(const MatrixInfo& matrix, const Schedule& schedule) const override {
    const Layout layout = multiplied_layout(matrix.layout, schedule.pipeline);
    const MmaTile tile{layout, schedule.tile_tokens};
    const int consumers = tile.running_consumers(schedule.tile_rows / kTileRows);
    const int activation_bytes = kTileSteps * schedule.tile_tokens * cuda::kTokenStepBytes;
    const int table_bytes = layout == matrix.layout ? static_cast<int>(matrix.table_bytes) : 0;
    cuda::SharedOffsets shared;
    shared.stages = tile.stages();
    shared.activation_stages = kTileSteps * shared.stages;
    shared.activations = cuda::sm80::kTableOffset + round_up(table_bytes, cuda::kTokenStepBytes);
    shared.weights = shared.activations + activation_bytes;
    shared.stage_bytes = activation_bytes + consumers * tile_plane_bytes(layout);
    if (layout != Layout::dense) {
      shared.consumer_bytes = stage_filling_bytes(matrix) - tile_plane_bytes(matrix.layout) + kTailSlackBytes +
                              (layout == Layout::block ? static_cast<int>(sizeof(BlockCode::TileHeader)) : 0);
    }
    shared.total_bytes = shared.activations + shared.stages * shared.stage_bytes +
                         (shared.stages + 1) * consumers * shared.consumer_bytes;
    return shared;
  }

  [[nodiscard]] Pipeline fastest_pipeline(Layout resident, std::int64_t tokens) const override {
    const std::int64_t most = resident == Layout::huffman ? kMostHuffmanTokens : kMostFusedTokens;
    return tokens > most ? Pipeline::full_decode : Pipeline::direct;
  }

  [[nodiscard]] int activation_stages(const MatrixInfo& /*matrix*/, Schedule /*schedule*/,
                                      const GpuProperties& /*gpu*/) const override {
    return 0;
  }

  [[nodiscard]] double estimated_microseconds(const GemmProblem& problem, const Schedule& schedule) const override {
    return calculated_microseconds(problem, schedule);
  }

  [[nodiscard]] Schedule grouped_schedule(const GemmProblem& problem) const override {
    return ranked_schedules(problem, Pipeline::direct, *this).at(0);
  }

  [[nodiscard]] GpuProperties usable_properties(Device device) const override { return gpu_properties(device); }

  void launch(const cuda::GemmArguments& arguments, const Schedule& schedule, const Queue& queue) const override {
    if constexpr (cuda::kBuilt) cuda::sm80::launch_gemm(arguments, schedule, queue);
  }
};

}  // namespace

const Generation& sm80() {
  static const Sm80 generation;
  return generation;
}

}  // namespace welter
