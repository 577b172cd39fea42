#include "bench.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>

#include "cublas_control.hpp"
#include "cutlass_control.hpp"
#include "schedules.hpp"
#include "trials.hpp"
#include "weights/linear/cublas.hpp"
#include "weights/linear/product.hpp"
#include "weights/matrix/decode.hpp"

namespace welter::bench {
namespace {

constexpr int kStaleByte = 0xff;

#ifdef WELTER_HAS_CUTLASS
constexpr bool kHasCutlass = true;
#else
constexpr bool kHasCutlass = false;
#endif

double microseconds_of(const Trial& trial) { return trial.row.microseconds(); }

bool same_but_for_pdl(const Schedule& first, Schedule second) {
  second.pdl = first.pdl;
  return first == second;
}

/// Gives each of our rows the time of its controls: the library, and the fastest uncompressed kernel launched the same
/// way.
void compare_with_controls(std::span<Trial> trials) {
  for (Trial& trial : trials) {
    Row& row = trial.row;
    if (!row.schedule) continue;
    for (const Trial& other : trials) {
      const Row& control = other.row;
      if (!control.is_timed()) continue;
      if (control.subject == Subject::library) row.library_microseconds = control.microseconds();
      if (control.matrix && control.matrix->layout == Layout::dense && control.mode == Mode::fast && control.schedule &&
          control.schedule->pdl == row.schedule->pdl) {
        row.dense_microseconds = std::min(control.microseconds(), row.dense_microseconds.value_or(HUGE_VAL));
      }
    }
  }
}

void keep_fastest_library(std::vector<Trial>& trials) {
  const auto is_library = [](const Trial& trial) { return trial.row.subject == Subject::library; };
  const auto first_of_ours = std::ranges::find_if_not(trials, is_library);
  if (first_of_ours == trials.begin()) return;
  std::ranges::sort(trials.begin(), first_of_ours, {}, microseconds_of);
  trials.erase(trials.begin() + 1, first_of_ours);
}

/// A host grants any allocation and kills the process later, so a case that cannot fit is refused by a rough count.
void require_memory(const Options& options, Shape shape, const Rig& rig) {
  const auto padded = [](std::int64_t side) { return static_cast<double>(round_up<std::int64_t>(side, 64)); };
  const double weights = padded(shape.out_features) * padded(shape.in_features);
  const double copies = (options.once ? 1.0 : kFewestCopies) * static_cast<double>(options.layouts.size() + 2);
  const auto activations =
      static_cast<double>(std::ranges::max(options.tokens) * (shape.out_features + shape.in_features));
  const double workloads = options.sweep && options.device.is_cuda() ? 2 : 1;
  const double bytes = workloads * sizeof(Bf16) * (copies * weights + activations);
  if (bytes > static_cast<double>(rig.memory_bytes())) {
    throw Error(fmt::format("this case needs about {:.0f} GB, and the device has {:.0f}", bytes / 1e9,
                            static_cast<double>(rig.memory_bytes()) / 1e9));
  }
}

/// Everything that is measured on one matrix.
class CaseRun {
 public:
  CaseRun(const Options& options, const Case& source, Rig& rig, Trials& trials, Results& results)
      : options_(options),
        source_(source),
        rig_(rig),
        trials_(trials),
        results_(results),
        timing_(load(Purpose::timing)) {
    if (options.device.is_cuda()) cublas_workspace_ = Buffer(kCublasWorkspaceBytes, options.device);
    if (options.sweep && options.device.is_cuda()) tuning_.emplace(load(Purpose::tuning));
  }

  void run() {
    if (!options_.once) measure_read();
    std::vector<Layout> layouts = options_.layouts;
    const bool needs_dense = !options_.once && !(options_.quick && options_.device.is_cuda());
    if (needs_dense && std::ranges::find(layouts, Layout::dense) == layouts.end()) {
      layouts.insert(layouts.begin(), Layout::dense);
    }
    for (const Layout layout : layouts) add_layout(layout);
    for (const std::int64_t tokens : options_.tokens) measure_products(tokens);
  }

 private:
  struct Packed {
    const PackedCopies* timing = nullptr;
    const PackedCopies* tuning = nullptr;
  };

  Workload load(Purpose purpose) {
    const std::int64_t most_tokens = std::ranges::max(options_.tokens);
    std::int64_t padded_tokens = most_tokens;
    for (const std::int64_t tokens : options_.tokens) padded_tokens = std::max(padded_tokens, paddings(tokens).back());
    return {rig_, source_, purpose, most_tokens, padded_tokens, !options_.once};
  }

  [[nodiscard]] Row new_row(Subject subject, const Copies& copies) const {
    Row row;
    row.subject = subject;
    row.source = &source_;
    row.copies = copies.count();
    row.bytes = static_cast<std::int64_t>(copies[0].size());
    row.beyond_cache = row.copies > 1 && row.copies * row.bytes > 4 * rig_.cache_bytes();
    return row;
  }

  void measure_read() {
    Trial read{new_row(Subject::read, timing_.plain()), [&](int copy) { rig_.read(timing_.plain()[copy]); }};
    trials_.time_briefly(read, timing_, 0);
    trials_.time_interleaved({&read, 1}, timing_, read.row.microseconds());
    read_microseconds_ = read.row.is_timed() ? read.row.microseconds() : 0;
    results_.add(read.row);
  }

  void add_layout(Layout layout) {
    Row row = new_row(Subject::encode, timing_.plain());
    row.copies = 0;
    row.matrix = MatrixInfo{.layout = layout};
    Packed packed;
    trials_.attempt(row, [&] {
      packed.timing = &timing_.pack(layout);
      row.matrix = packed.timing->info;
      row.samples = {packed.timing->encode_microseconds};
      if (tuning_) packed.tuning = &tuning_->pack(layout);
    });
    results_.add(row);
    if (!row.failure.empty()) return;
    measure_decode(*packed.timing);
    packed_.push_back(packed);
  }

  void measure_decode(const PackedCopies& matrix) {
    const auto weights = static_cast<std::size_t>(source_.shape.weights());
    const std::span<std::byte> out = workspace(weights * sizeof(Bf16));
    auto* decoded = reinterpret_cast<Bf16*>(out.data());
    Trial trial{new_row(Subject::decode, matrix.copies),
                [&](int copy) { decode(matrix.view(copy), decoded, rig_.queue()); }};
    trial.row.matrix = matrix.info;
    trial.row.bytes += std::ssize(out);
    // It decodes over two different fillings, so that no weight passes by matching what was there before.
    for (const int filling : {0, kStaleByte}) {
      trials_.attempt(trial.row, [&] {
        rig_.fill(out, filling);
        trial.launch(matrix.copies.count() - 1);
        const std::int64_t wrong = rig_.count_differences({decoded, weights}, timing_.dense(0).data);
        if (wrong != 0) trial.row.failure = fmt::format("{} of {} weights decode wrongly", wrong, weights);
      });
    }
    if (!options_.once) trials_.time_briefly(trial, timing_, 0);
    results_.add(trial.row);
  }

  /// All our trials use this one workspace. It moves when it grows, so launches look it up each time, and it grows only
  /// between graphs.
  std::span<std::byte> workspace(std::size_t bytes) {
    make_room(workspace_, bytes, options_.device);
    return workspace_.span().first(bytes);
  }

  /// The layer's own choice runs through `Linear`, as a caller's does. Any other schedule runs through `multiply`.
  Trial product_trial(Subject subject, const Workload& workload, const PackedCopies& matrix, Mode mode,
                      std::int64_t tokens, const Schedule& schedule) {
    Trial trial{new_row(subject, matrix.copies), nullptr};
    trial.row.tokens = tokens;
    trial.row.matrix = matrix.info;
    trial.row.schedule = schedule;
    trial.row.mode = mode;
    trials_.attempt(trial.row, [&] {
      const Product product = workload.product(tokens);
      const Schedule own = matrix.linear(0, mode).schedule(product);
      trial.row.is_default = same_but_for_pdl(schedule, own);
      const std::size_t bytes = workspace_bytes(matrix.info, product, schedule, options_.device);
      rig_.fill(workspace(bytes), kStaleByte);
      trial.launch = [this, &matrix, mode, product, schedule, bytes, is_own = schedule == own](int copy) {
        const std::span<std::byte> room = workspace_.span().first(bytes);
        if (is_own) return matrix.linear(copy, mode).multiply(product, room, rig_.queue());
        multiply(matrix.view(copy), product, schedule, room, rig_.queue());
      };
    });
    return trial;
  }

  /// The first, middle and last token must each get the bits that they get alone.
  void check_invariance(Trial& trial, const PackedCopies& matrix) {
    trials_.attempt(trial.row, [&] {
      const auto [out_features, in_features] = source_.shape;
      const Product all = timing_.product(trial.row.tokens);
      const Linear linear = matrix.linear(0, Mode::batch_invariant);
      const Buffer alone(out_features * sizeof(Bf16), options_.device);
      trial.launch(0);
      rig_.wait();  // The workspace may grow.
      for (const std::int64_t token : {std::int64_t{0}, all.tokens / 2, all.tokens - 1}) {
        const Product one{all.x + token * in_features, alone.as<Bf16>(), 1};
        linear.multiply(one, workspace(linear.workspace_bytes(one)), rig_.queue());
        if (const std::int64_t wrong =
                rig_.count_differences({one.y, one.y + out_features}, all.y + token * out_features)) {
          throw Error(fmt::format("{} of token {}'s outputs differ from those that it gets alone", wrong, token));
        }
      }
    });
  }

  /// The two fastest algorithms for the tokens as they are, and the fastest for them padded.
  std::vector<Trial> cublas_finalists(std::int64_t tokens) {
    std::vector<Trial> finalists = ranked_cublas(tokens, tokens);
    finalists.resize(std::min<std::size_t>(finalists.size(), 2));
    std::vector<Trial> padded;
    for (const std::int64_t padded_tokens : paddings(tokens)) {
      if (padded_tokens != tokens) padded.push_back(ranked_cublas(tokens, padded_tokens).front());
    }
    if (!padded.empty()) finalists.push_back(std::ranges::min(padded, {}, microseconds_of));
    for (Trial& finalist : finalists) finalist.row.tokens = tokens;
    return finalists;
  }

  /// Returns at least one trial, the fastest first.
  const std::vector<Trial>& ranked_cublas(std::int64_t tokens, std::int64_t padded_tokens) {
    std::vector<Trial>& algorithms = cublas_[padded_tokens];
    if (!algorithms.empty()) return algorithms;
    Row row = new_row(Subject::library, timing_.plain());
    row.tokens = tokens;
    row.padded_tokens = padded_tokens;
    if (!trials_.attempt(row, [&] { algorithms = cublas_trials(row, timing_, cublas_workspace_, rig_.queue()); })) {
      algorithms = {{row, nullptr}};
    }
    trials_.time_in_short_turns(algorithms, timing_, 0, 1);
    std::ranges::sort(algorithms, {}, microseconds_of);
    return algorithms;
  }

  /// The three fastest of CUTLASS's tiles and splits.
  std::vector<Trial> cutlass_finalists(std::int64_t tokens) {
    Row row = new_row(Subject::library, timing_.plain());
    row.tokens = tokens;
    std::vector<Trial> gemms;
    trials_.attempt(row, [&] {
      if constexpr (kHasCutlass) {
        for (const CutlassGemm& gemm : cutlass_gemms(timing_.dense(0), timing_.product(tokens), rig_.queue())) {
          gemms.push_back({row, [this, gemm](int copy) { gemm.launch(timing_.dense(copy).data); }, kLibraryErrorLimit});
          gemms.back().row.algorithm = gemm.name;
        }
      }
    });
    if (!row.failure.empty()) return {{row, nullptr}};
    trials_.time_in_short_turns(gemms, timing_, 0, 1);
    std::ranges::sort(gemms, {}, microseconds_of);
    // One that fails might have been the fastest, so it fails the run.
    for (const Trial& gemm : gemms) {
      if (!gemm.row.failure.empty()) results_.add(gemm.row);
    }
    std::erase_if(gemms, [](const Trial& gemm) { return !gemm.row.is_timed(); });
    gemms.resize(std::min<std::size_t>(gemms.size(), 3));
    return gemms;
  }

  /// The fastest schedule of each family, on the tuning weights.
  std::vector<Schedule> sweep(Workload& workload, const PackedCopies& matrix, std::int64_t tokens, double estimate) {
    std::vector<std::pair<Schedule, double>> winners;
    for (const Schedule& schedule : allowed_schedules(matrix.linear(0, Mode::fast), tokens, options_)) {
      Trial trial = product_trial(Subject::candidate, workload, matrix, Mode::fast, tokens, schedule);
      trials_.time_briefly(trial, workload, estimate);
      results_.add(trial.row);
      if (!trial.row.is_timed()) continue;
      const auto rival =
          std::ranges::find_if(winners, [&](const auto& winner) { return same_family(winner.first, schedule); });
      if (rival == winners.end()) {
        winners.emplace_back(schedule, microseconds_of(trial));
      } else if (microseconds_of(trial) < rival->second) {
        *rival = {schedule, microseconds_of(trial)};
      }
    }
    std::vector<Schedule> schedules;
    schedules.reserve(winners.size());
    for (const auto& winner : winners) schedules.push_back(winner.first);
    return schedules;
  }

  [[nodiscard]] bool is_control(const Packed& packed) const {
    return std::ranges::find(options_.layouts, packed.timing->info.layout) == options_.layouts.end();
  }

  /// Picks each pipeline's first candidate. A quick run, or one beside a sweep's winners, takes only the very first.
  void add_finalists(const Packed& packed, Mode mode, std::int64_t tokens, double estimate,
                     std::vector<Trial>& finalists) {
    std::vector<Schedule> chosen;
    const bool take_all = !options_.schedules.empty() && !is_control(packed);
    for (const Schedule& schedule : allowed_schedules(packed.timing->linear(0, mode), tokens, options_)) {
      if (options_.quick && !take_all && !chosen.empty() && !same_but_for_pdl(chosen.front(), schedule)) continue;
      const auto stands_for_it = [&](const Schedule& earlier) {
        return earlier.pdl == schedule.pdl && (tuning_ || earlier.pipeline == schedule.pipeline);
      };
      if (take_all || std::ranges::none_of(chosen, stands_for_it)) chosen.push_back(schedule);
    }
    const auto winners =
        tuning_ && mode == Mode::fast ? sweep(*tuning_, *packed.tuning, tokens, estimate) : std::vector<Schedule>();
    for (const Schedule& winner : winners) {
      if (std::ranges::find(chosen, winner) == chosen.end()) chosen.push_back(winner);
    }
    for (const Schedule& schedule : chosen) {
      finalists.push_back(product_trial(Subject::product, timing_, *packed.timing, mode, tokens, schedule));
      if (mode == Mode::batch_invariant) check_invariance(finalists.back(), *packed.timing);
      finalists.back().row.is_tuned = std::ranges::find(winners, schedule) != winners.end();
    }
  }

  void measure_products(std::int64_t tokens) {
    std::vector<Trial> finalists;
    if (options_.device.is_cuda() && !options_.once) {
      finalists = options_.cutlass ? cutlass_finalists(tokens) : cublas_finalists(tokens);
    }
    const bool has_library = !finalists.empty() && finalists.front().row.is_timed();
    const double estimate = has_library ? microseconds_of(finalists.front()) : read_microseconds_;
    for (const Packed& packed : packed_) {
      for (const Mode mode : is_control(packed) ? std::vector{Mode::fast} : options_.modes) {
        Row row = new_row(Subject::product, packed.timing->copies);
        row.tokens = tokens;
        row.matrix = packed.timing->info;
        row.mode = mode;
        row.is_default = true;  // This makes the summary count the failure.
        if (!trials_.attempt(row, [&] { add_finalists(packed, mode, tokens, estimate, finalists); })) results_.add(row);
      }
    }
    if (options_.once) {
      for (Trial& trial : finalists) {
        trials_.run_once(trial, timing_);
        results_.add(trial.row);
      }
      return;
    }
    report(finalists, estimate, options_.energy);
    if (!options_.reuse) return;
    for (Trial& trial : finalists) {
      trial.row.copies = 1;
      trial.row.beyond_cache = false;
    }
    report(finalists, estimate, false);
  }

  void report(std::vector<Trial> finalists, double estimate, bool with_energy) {
    if (options_.quick) {
      trials_.time_in_short_turns(finalists, timing_, estimate, timing_.input_seeds());
    } else {
      trials_.time_interleaved(finalists, timing_, estimate);
    }
    keep_fastest_library(finalists);
    compare_with_controls(finalists);
    for (Trial& trial : finalists) {
      // Energy takes seconds a row, so after a sweep it is spent on the winners alone.
      if (with_energy && (!tuning_ || !trial.row.schedule || trial.row.is_tuned)) trials_.measure_energy(trial);
      results_.add(trial.row);
    }
  }

  const Options& options_;
  const Case& source_;
  Rig& rig_;
  Trials& trials_;
  Results& results_;
  Workload timing_;
  std::optional<Workload> tuning_;
  std::vector<Packed> packed_;
  std::map<std::int64_t, std::vector<Trial>> cublas_;
  Buffer workspace_;
  Buffer cublas_workspace_;
  double read_microseconds_ = 0;
};

}  // namespace

int run(const Options& options) {
  if (options.cutlass && !(kHasCutlass && options.device.is_cuda())) {
    throw Error(
        "--cutlass needs a GPU, and a build with -DWELTER_CUTLASS=FOLDER, which names CUTLASS's include folder");
  }
  const std::unique_ptr<Rig> rig = make_rig(options.device, options.threads);
  const Board board(options.device);
  Results results(options, *rig, board);
  Trials trials(*rig, board, results);
  for (const Case& source : options.cases) {
    Row row;
    row.subject = Subject::read;
    row.source = &source;
    const auto run_case = [&] {
      require_memory(options, source.shape, *rig);
      CaseRun(options, source, *rig, trials, results).run();
    };
    if (!trials.attempt(row, run_case)) results.add(row);
  }
  results.finish();
  results.require_written();
  return results.failures();
}

}  // namespace welter::bench
