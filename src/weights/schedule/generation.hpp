// All that scheduling must know about a generation of GPUs and its GEMM kernel. Each kernel has one file here,
// named for the folder in weights/cuda/ that holds it.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "weights/cuda/gemm/arguments.hpp"

namespace welter {

/// The reason why a schedule cannot run, or nothing if it can.
using Objection = std::optional<std::string_view>;

struct GemmProblem {
  const MatrixInfo& matrix;
  std::int64_t tokens;
  const GpuProperties& gpu;
  int groups = 0;  ///< The number of experts in a grouped GEMM, or 0 for a plain product.
  int parts = 0;   ///< If not 0, in_features must be added up in this many parts.
};

class Generation {
 public:
  static constexpr std::array kDeepRings{2, 3, 4, 6};

  struct Traits {
    Kernel kernel;
    /// With clusters, the kernel can multicast, and adds up a split-K in shared memory and not in the workspace.
    bool has_clusters;
    /// Without a ring of their own, activations are loaded in the same stages as the weights.
    bool has_activation_ring;
    /// The rule cuts the tokens into many tiles only if those are at least this wide.
    int narrowest_of_many_tiles;
    /// The depths of the ring of weights that the rule tries. The first is the least that the kernel takes.
    std::span<const int> sensible_stages = kDeepRings;
    /// The rule puts at most this many persistent blocks on an SM.
    int most_persistent_on_an_sm = 2;
    /// In a grouped GEMM with wide tiles, a band has this many tiles of tokens.
    int wide_expert_band_tiles = 8;
  };

  explicit Generation(const Traits& own_traits) : traits(own_traits) {}
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  virtual ~Generation() = default;

  // What the kernel can do. `layout` is the one that it multiplies from, after any first step of the pipeline.
  [[nodiscard]] virtual Objection objection_to_gpu(const GpuProperties& gpu) const = 0;
  /// Checks the limits that are this kernel's own. `objection_to` checks those that all kernels have.
  [[nodiscard]] virtual Objection objection_to_schedule(Layout layout, const Schedule& schedule) const = 0;
  [[nodiscard]] virtual bool has_tile_width(Layout layout, int tile_tokens) const = 0;
  [[nodiscard]] virtual int block_threads(Layout layout, int consumers, int tile_tokens) const = 0;
  /// The registers that each thread has at launch.
  [[nodiscard]] virtual int registers(Layout layout, int tile_tokens) const = 0;
  /// By default each stage of weights holds its own tails.
  [[nodiscard]] virtual cuda::SharedOffsets shared_offsets(const MatrixInfo& matrix, const Schedule& schedule) const;

  // This generation's part of the built-in rule.
  [[nodiscard]] virtual double estimated_microseconds(const GemmProblem& problem, const Schedule& schedule) const = 0;
  [[nodiscard]] virtual Pipeline fastest_pipeline(Layout resident, std::int64_t tokens) const = 0;
  /// The depth of the ring of activations that suits the rest of `schedule`, or 0 if there is no such ring.
  [[nodiscard]] virtual int activation_stages(const MatrixInfo& matrix, Schedule schedule,
                                              const GpuProperties& gpu) const = 0;
  /// A direct schedule that needs no workspace, for tokens that are spread over experts. `problem.parts` is 0 or 1.
  [[nodiscard]] virtual Schedule grouped_schedule(const GemmProblem& problem) const = 0;

  // These two call CUDA.
  /// The device's properties, limited to what this process may use of it.
  [[nodiscard]] virtual GpuProperties usable_properties(Device device) const = 0;
  virtual void launch(const cuda::GemmArguments& arguments, const Schedule& schedule, const Queue& queue) const = 0;

  const Traits traits;
};

const Generation& sm80();
const Generation& sm90();

/// The rule takes the first whose kernel a GPU runs.
std::span<const Generation* const> all_generations();

/// The generation that this kernel belongs to.
const Generation& generation_of(Kernel kernel);

/// The first generation whose kernel this GPU runs.
const Generation& generation_of(const GpuProperties& gpu);

/// The properties that schedules are chosen for. Throws if the GPU does not exist or is too old.
const GpuProperties& scheduled_gpu(Device device);

}  // namespace welter
