// Finding a plan by timing a whole step of a model. The search has a coordinate for each layout and shape:
//
//  1. Take the coordinate with the most bytes. Time each of its candidates with the others fixed: pipeline, kernel,
//     tile, ring depth, split and, for `huffman` from 64 tokens on, decoding ahead on all, a quarter or an eighth of
//     the SMs.
//  2. Time the fastest again, in turns with the best plan so far. It is taken only if it wins all three rounds, and by
//     more than the noise: the spread of the first timings, and at least 0.2%.
//  3. Go on to the next coordinate, until a whole round gains nothing or the time is up.
//  4. Time the result against no plan in the same way, and drop it unless it wins.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "weights/schedule/schedule.hpp"
#include "welter/plan.hpp"

#pragma GCC visibility push(default)
namespace welter {

/// The matrices that one step multiplies by this many tokens.
struct Step {
  std::int64_t tokens = 1;
  std::vector<MatrixInfo> matrices;
};

/// Measures the seconds that a step of `tokens` takes under `plan`, afresh on each call. Infinity rules the plan out.
using StepTimer = std::function<double(const Plan& plan, std::int64_t tokens)>;

struct TuneOptions {
  /// The file that each step's entries are added to; by default the cached plan. Its entries for other shapes and
  /// counts stay.
  std::optional<std::filesystem::path> plan{};
  /// The time limit for all steps together. The search stops early enough to check its result, but times each step at
  /// least once.
  double seconds = 240;
  std::size_t scratch_bytes = kMostScratchBytes;  ///< The limit for slots and other scratch together.
  std::function<void(const std::string& line)> progress{};
};

struct TunedStep {
  std::int64_t tokens = 0;
  /// These two are timed in turns after the search. They are equal if nothing beat the built-in rule.
  double untuned_seconds = 0;
  double tuned_seconds = 0;
  int trials = 0;          ///< How often the timer was called.
  bool converged = false;  ///< This is false if time ran out first.
  std::map<PlanKey, Choice> choices{};
};

struct TuneReport {
  std::filesystem::path plan;
  double seconds = 0;
  std::vector<TunedStep> steps{};
};

/// Returns one JSON object, with the members' names as keys.
std::string to_json(const TuneReport& report);

/// What the tuner tries for a matrix: `candidate_schedules`, then ways to decode ahead.
std::vector<Choice> candidate_choices(const MatrixInfo& matrix, std::int64_t tokens, const GpuProperties& gpu);

/// Runs a coordinate descent, with a coordinate for each layout and shape. Steps divide the token counts between two
/// powers of two among them: 300 and 400 tokens give entries for 257 to 300 and for 301 to 512. It throws before timing
/// anything if two steps have the same tokens, or if the plan's file is malformed, is for another GPU or cannot be
/// written.
TuneReport tune(std::span<const Step> steps, const GpuProperties& gpu, const StepTimer& timer,
                const TuneOptions& options = {});

/// How `tune_model` loads a model.
struct ModelOptions {
  Device device;
  int threads = 0;
  Layout layout = Layout::palette;
  std::optional<std::int64_t> memory_bytes{};  ///< If given, `choose_layouts` overrules the layout.
  bool merges = true;
  std::function<void(const std::string& reason)> skipped{};  ///< It is told why a candidate could not run.
};

/// Runs `tune` at each token count on the projections of a bundle or a BF16 model, which run one after another on a
/// GPU.
TuneReport tune_model(const std::filesystem::path& model, std::span<const std::int64_t> tokens,
                      const ModelOptions& loading, TuneOptions options = {});

}  // namespace welter
#pragma GCC visibility pop
