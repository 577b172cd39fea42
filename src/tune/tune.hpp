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

#include "welter/decode_ahead.hpp"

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
  /// The file to add to, after each step; by default the cached plan. Its entries for other shapes and counts stay.
  std::optional<std::filesystem::path> plan{};
  /// For all steps together. The search stops early enough to check its result, but times each step at least once.
  double seconds = 240;
  std::size_t scratch_bytes = kMostScratchBytes;  ///< For slots and other scratch together.
  std::function<void(const std::string& line)> progress{};
};

struct TunedStep {
  std::int64_t tokens = 0;
  /// Timed in turns after the search. They are equal if nothing beat the built-in rule.
  double untuned_seconds = 0;
  double tuned_seconds = 0;
  int trials = 0;          ///< Calls of the timer.
  bool converged = false;  ///< False if time ran out first.
  std::map<PlanKey, Choice> choices{};
};

struct TuneReport {
  std::filesystem::path plan;
  double seconds = 0;
  std::vector<TunedStep> steps{};
};

/// One object with the members' names as keys.
std::string to_json(const TuneReport& report);

/// What the tuner tries for a matrix: `candidate_schedules`, then ways to decode ahead.
std::vector<Choice> candidate_choices(const MatrixInfo& matrix, std::int64_t tokens, const GpuProperties& gpu);

/// Coordinate descent, with a coordinate for each layout and shape. Steps share out the counts between two powers of
/// two: 300 and 400 tokens give entries for 257 to 300 and for 301 to 512. Throws before timing anything if the plan's
/// file is malformed, is for another GPU, or cannot be written, and if two steps have the same tokens.
TuneReport tune(std::span<const Step> steps, const GpuProperties& gpu, const StepTimer& timer,
                const TuneOptions& options = {});

/// How `tune_model` loads a model.
struct ModelOptions {
  Device device;
  int threads = 0;
  Layout layout = Layout::palette;
  std::optional<std::int64_t> memory_bytes{};  ///< If given, `choose_layouts` overrules the layout.
  bool merges = true;
  std::function<void(const std::string& reason)> skipped{};  ///< Told why a candidate could not run.
};

/// `tune` for the projections of a bundle or a BF16 model, run one after another on a GPU, at each count of tokens.
TuneReport tune_model(const std::filesystem::path& model, std::span<const std::int64_t> tokens,
                      const ModelOptions& loading, TuneOptions options = {});

}  // namespace welter
#pragma GCC visibility pop
