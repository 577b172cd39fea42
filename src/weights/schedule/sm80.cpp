// The limits and heuristics of the mma.sync kernel, which serves every GPU but Hopper.
#include "base/gpu.hpp"
#include "weights/cuda/sm80/gemm.hpp"
#include "weights/schedule/generation.hpp"
#include "weights/schedule/rule.hpp"

namespace welter {
namespace {

/// The kernel decodes each weight again for every 64 tokens. Past this many, decoding once for cuBLAS is faster.
constexpr std::int64_t kMostFusedTokens = 128;
constexpr int kRegisters = 128;

/// These are not fitted. They are the kernel's times for one tile on an H100, on a full SM and alone.
constexpr KernelCosts kCosts{.busy_us_per_token = 0.01, .latency_us_per_token = 0.0165, .split_us = 0.86};

class Sm80 final : public Generation {
 public:
  Sm80()
      : Generation({.kernel = Kernel::mma,
                    .has_clusters = false,
                    .has_persistent_blocks = false,
                    .has_pdl = false,
                    .has_activation_ring = false,
                    .split_unit_steps = layout::kTileSteps,
                    .narrowest_of_many_tiles = 16,
                    .costs = kCosts}) {}

  [[nodiscard]] Objection objection_to_gpu(const GpuProperties& gpu) const override {
    if (gpu.compute_capability < 80) return "the mma kernel needs sm_80 or later";
    return std::nullopt;
  }

  [[nodiscard]] Objection objection_to_schedule(Layout layout, const Schedule& schedule) const override {
    if (!has_tile_width(layout, schedule.tile_tokens)) return "tile_tokens must be a power of two from 8 to 64";
    return std::nullopt;
  }

  [[nodiscard]] bool has_tile_width(Layout /*layout*/, int tile_tokens) const override {
    return cuda::sm80::has_width(tile_tokens);
  }

  [[nodiscard]] int block_threads(int consumers, int /*tile_tokens*/) const override {
    return cuda::sm80::block_threads(consumers);
  }

  [[nodiscard]] int registers(Layout /*layout*/, int /*tile_tokens*/) const override { return kRegisters; }

  [[nodiscard]] Pipeline fastest_pipeline(Layout /*resident*/, std::int64_t tokens) const override {
    return tokens > kMostFusedTokens ? Pipeline::full_decode : Pipeline::direct;
  }

  [[nodiscard]] int activation_stages(const MatrixInfo& /*matrix*/, Schedule /*schedule*/,
                                      const GpuProperties& /*gpu*/) const override {
    return 0;
  }

  [[nodiscard]] Schedule grouped_schedule(const MatrixInfo& experts, std::int64_t tokens, int groups,
                                          const GpuProperties& gpu) const override {
    return best_grouped_schedule({experts, tokens, gpu, groups}, *this);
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
