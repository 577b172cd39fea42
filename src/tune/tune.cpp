#include "tune/tune.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <set>

#include "base/text.hpp"
#include "load/decode_ahead.hpp"
#include "tune/plan_file.hpp"
#include "weights/schedule/rule.hpp"

namespace welter {
namespace {

/// Below this a product waits for memory, and decoding beside it only adds traffic.
constexpr std::int64_t kFewestTokensAhead = 64;
/// A comparison times each of its two plans this often.
constexpr int kRounds = 3;
/// No smaller fraction of a step counts as a gain, however steady the clock is.
constexpr double kLeastNoise = 0.002;

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// The matrices of one key.
struct Coordinate {
  PlanKey key;
  MatrixInfo matrix;  ///< It has the largest tiles of them all, so a schedule that runs on it runs on each.
  std::int64_t bytes = 0;
};

/// Steps divide the token counts between two powers of two among them. Each takes the counts up to its own, and the
/// largest step also takes the rest.
std::pair<std::int64_t, std::int64_t> range_of(const Step& step, std::span<const Step> steps) {
  const PlanKey whole = PlanKey::of({}, step.tokens);
  std::pair range{whole.fewest_tokens(), whole.tokens};
  for (const Step& other : steps) {
    if (other.tokens < step.tokens) range.first = std::max(range.first, other.tokens + 1);
    if (other.tokens > step.tokens && other.tokens <= whole.tokens) range.second = step.tokens;
  }
  return range;
}

/// The coordinates with the most bytes have the most to gain, so they come first.
std::vector<Coordinate> coordinates_of(const Step& step, std::span<const Step> steps) {
  const auto [first, last] = range_of(step, steps);
  std::vector<Coordinate> coordinates;
  for (const MatrixInfo& matrix : step.matrices) {
    const PlanKey key = PlanKey::of(matrix, last).between(first, last);
    auto found = std::ranges::find(coordinates, key, &Coordinate::key);
    if (found == coordinates.end()) found = coordinates.insert(found, {key, matrix});
    found->matrix.max_tile_bytes = std::max(found->matrix.max_tile_bytes, matrix.max_tile_bytes);
    found->matrix.table_bytes = std::max(found->matrix.table_bytes, matrix.table_bytes);
    found->bytes += matrix.packed_bytes;
  }
  std::ranges::stable_sort(coordinates, std::greater{}, &Coordinate::bytes);
  return coordinates;
}

/// Slots are held for the whole step, so a product that decodes for itself needs room beside them.
std::size_t peak_scratch_bytes(const Plan& plan) {
  std::vector<DecodeAhead::Item> ahead;
  std::size_t in_line = 0;
  for (const auto& [key, choice] : plan.choices) {
    const MatrixInfo matrix{key.layout, 0, key.out_features, key.in_features};
    if (choice.decode_multiprocessors != 0) {
      ahead.push_back({{matrix}, choice});
    } else {
      in_line = std::max(in_line, scratch_bytes(matrix, choice.schedule.pipeline));
    }
  }
  return DecodeAhead::slot_bytes(ahead) + in_line;
}

/// The search for one step.
class Descent {
 public:
  Descent(std::int64_t tokens, std::span<const Coordinate> coordinates, const GpuProperties& gpu,
          const StepTimer& timer, const TuneOptions& options)
      : gpu_(gpu), timer_(timer), options_(options), coordinates_(coordinates), result_{tokens} {}

  TunedStep run(double deadline) {
    const Plan untuned{gpu_.name};
    best_ = untuned;
    std::vector times{time(untuned)};
    while (times.size() < kRounds && has_time(2 * kRounds, deadline)) times.push_back(time(untuned));
    best_seconds_ = result_.untuned_seconds = result_.tuned_seconds = median(times);
    if (!std::isfinite(best_seconds_)) throw Error("the step could not be timed without a plan");
    noise_ = std::max(kLeastNoise, 1 - std::ranges::min(times) / best_seconds_);

    descend(deadline);
    if (best_ != untuned) {
      const Comparison last = compare(untuned, best_);
      result_.untuned_seconds = last.holder_seconds;
      result_.tuned_seconds = last.challenger_wins ? last.challenger_seconds : last.holder_seconds;
      if (last.challenger_wins) result_.choices = best_.choices;
    }
    return result_;
  }

 private:
  struct Comparison {
    double holder_seconds;
    double challenger_seconds;
    bool challenger_wins;
  };

  /// Goes round until every coordinate has been swept since the last gain.
  void descend(double deadline) {
    const std::size_t count = coordinates_.size();
    std::size_t settled = 0;
    for (std::size_t turn = 0; settled < count; ++turn) {
      // Time is reserved for two comparisons: one for this coordinate's winner, and the final one.
      if (!has_time(4 * kRounds + 1, deadline)) return;
      const Coordinate& coordinate = coordinates_[turn % count];
      const Plan before = best_;
      const bool is_complete = sweep(coordinate, deadline - 4 * kRounds * trial_seconds(), count - turn % count);
      settled = !is_complete ? 0 : best_ == before ? settled + 1 : 1;
      if (options_.progress) {
        options_.progress(fmt::format("{} tokens, round {}, {}: {:.3f} ms a step", result_.tokens, turn / count + 1,
                                      describe(coordinate.key), 1e3 * best_seconds_));
      }
    }
    result_.converged = true;
  }

  /// Tries a coordinate's candidates with the others fixed. Returns false if its part of the time ran out.
  bool sweep(const Coordinate& coordinate, double deadline, std::size_t coordinates_left) {
    const double sweep_end = now() + (deadline - now()) / static_cast<double>(coordinates_left);
    const std::vector<Plan> plans = neighbours(coordinate);
    // The best plan so far is timed again, since a GPU's clock drifts as it warms.
    best_seconds_ = time(best_);
    double fastest_seconds = best_seconds_ * (1 - noise_);
    const Plan* fastest = nullptr;
    auto next = plans.begin();
    for (; next != plans.end() && has_time(1, sweep_end); ++next) {
      if (const double seconds = time(*next); seconds < fastest_seconds) {
        fastest_seconds = seconds;
        fastest = &*next;
      }
    }
    if (fastest != nullptr) {
      // The shortest of many timings is partly luck, so fresh timings decide.
      if (const Comparison again = compare(best_, *fastest); again.challenger_wins) {
        best_ = *fastest;
        best_seconds_ = again.challenger_seconds;
      }
    }
    return next == plans.end();
  }

  /// The plans that differ from the best in one coordinate. The first candidate is the rule's, and so has no entry.
  [[nodiscard]] std::vector<Plan> neighbours(const Coordinate& coordinate) const {
    std::vector<Plan> plans;
    const std::vector<Choice> candidates = candidate_choices(coordinate.matrix, result_.tokens, gpu_);
    for (const Choice& choice : candidates) {
      Plan plan = best_;
      plan.choices.erase(coordinate.key);
      if (choice != candidates.front()) plan.choices[coordinate.key] = choice;
      if (plan != best_ && peak_scratch_bytes(plan) <= options_.scratch_bytes) plans.push_back(std::move(plan));
    }
    return plans;
  }

  /// The challenger must win every round, and the medians by more than the noise.
  Comparison compare(const Plan& holder, const Plan& challenger) {
    std::vector<double> holder_times;
    std::vector<double> challenger_times;
    bool wins_all = true;
    for (int round = 0; round < kRounds && wins_all; ++round) {
      if (round % 2 == 0) holder_times.push_back(time(holder));
      challenger_times.push_back(time(challenger));
      if (round % 2 != 0) holder_times.push_back(time(holder));
      wins_all = challenger_times.back() < holder_times.back();
    }
    const double held = median(holder_times);
    const double challenged = median(challenger_times);
    return {held, challenged, wins_all && challenged < held * (1 - noise_)};
  }

  double time(const Plan& plan) {
    const double start = now();
    const double seconds = timer_(plan, result_.tokens);
    timer_seconds_ += now() - start;
    ++result_.trials;
    return seconds;
  }

  [[nodiscard]] double trial_seconds() const { return timer_seconds_ / result_.trials; }
  [[nodiscard]] bool has_time(int trials, double deadline) const { return now() + trials * trial_seconds() < deadline; }

  const GpuProperties& gpu_;
  const StepTimer& timer_;
  const TuneOptions& options_;
  std::span<const Coordinate> coordinates_;
  TunedStep result_;
  Plan best_;
  double best_seconds_ = 0;
  double noise_ = 0;
  double timer_seconds_ = 0;
};

void check_arguments(std::span<const Step> steps, const TuneOptions& options) {
  if (!(options.seconds > 0)) throw Error(fmt::format("the time limit must be positive, not {}", options.seconds));
  std::set<std::int64_t> counts;
  for (const Step& step : steps) {
    if (step.tokens < 1) throw Error(fmt::format("token counts must be positive, not {}", step.tokens));
    if (step.matrices.empty()) {
      throw Error(fmt::format("the step has no product of {} tokens that a plan could change", step.tokens));
    }
    if (!counts.insert(step.tokens).second) throw Error(fmt::format("{} tokens are given twice", step.tokens));
  }
}

Plan plan_to_extend(const std::filesystem::path& path, const GpuProperties& gpu) {
  std::error_code unreachable;
  Plan plan = exists(path, unreachable) ? read_plan(path) : Plan{gpu.name};
  if (plan.gpu != gpu.name) {
    throw Error(fmt::format("{} holds a plan for {}, and this is {}: name another file", shown(path),
                            in_quotes(plan.gpu), in_quotes(gpu.name)));
  }
  return plan;
}

}  // namespace

std::vector<Choice> candidate_choices(const MatrixInfo& matrix, std::int64_t tokens, const GpuProperties& gpu) {
  std::vector<Choice> choices;
  for (const Schedule& schedule : promising_schedules(matrix, tokens, gpu)) choices.push_back({schedule});
  if (matrix.layout != Layout::huffman || tokens < kFewestTokensAhead) return choices;
  for (const int parts : {1, 4, 8}) {
    // If decoding has all SMs, it takes turns with the products. If it has only some, the products are scheduled for
    // the rest.
    const int decoding = std::max(gpu.multiprocessors / parts, 1);
    GpuProperties rest = gpu;
    if (decoding < gpu.multiprocessors) rest.multiprocessors -= decoding;
    std::set offered{Pipeline::direct};
    for (const Schedule& schedule : promising_schedules(matrix, tokens, rest)) {
      if (offered.insert(schedule.pipeline).second) choices.push_back({schedule, decoding});
    }
  }
  return choices;
}

TuneReport tune(std::span<const Step> steps, const GpuProperties& gpu, const StepTimer& timer,
                const TuneOptions& options) {
  check_arguments(steps, options);
  const double start = now();
  TuneReport report{options.plan ? *options.plan : cached_plan_path(gpu)};
  write_plan(plan_to_extend(report.plan, gpu), report.plan);
  for (const Step& step : steps) {
    const double step_seconds =
        (start + options.seconds - now()) / static_cast<double>(steps.size() - report.steps.size());
    const std::vector<Coordinate> coordinates = coordinates_of(step, steps);
    const TunedStep& tuned =
        report.steps.emplace_back(Descent(step.tokens, coordinates, gpu, timer, options).run(now() + step_seconds));
    // A search that was cut short with nothing found is no reason to drop an earlier one's entries.
    if (!tuned.converged && tuned.choices.empty()) continue;
    Plan plan = plan_to_extend(report.plan, gpu);
    for (const Coordinate& coordinate : coordinates) plan.erase(coordinate.key);
    plan.choices.insert(tuned.choices.begin(), tuned.choices.end());
    write_plan(plan, report.plan);
  }
  report.seconds = now() - start;
  return report;
}

}  // namespace welter
