// `welter tune`.
#include <fmt/core.h>

#include <iostream>
#include <limits>
#include <memory>

#include "bench/stack.hpp"
#include "commands.hpp"
#include "options.hpp"
#include "terminal.hpp"
#include "welter/budget.hpp"

namespace welter::cli {
namespace {

struct Arguments {
  std::string model;
  std::vector<std::int64_t> tokens = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024};
  std::string layout = "auto";
  std::vector<std::string> memory;
  std::string device = "cuda";
  TuneOptions tuning;
  int threads = 0;
  bool unmerged = false;
  bool json = false;
  bool quiet = false;
};

bench::StackOptions stack_options(const Arguments& arguments) {
  bench::StackOptions options{.device = parse_device(arguments.device), .threads = arguments.threads};
  options.merges = !arguments.unmerged;
  if (arguments.layout != "auto") options.layout = parse_layout(arguments.layout);
  for (const std::int64_t bytes : parse_each("--memory", arguments.memory, parse_bytes)) options.memory_bytes = bytes;
  if (options.memory_bytes && arguments.layout != "auto") {
    throw CLI::ValidationError("--memory", "a budget chooses the layouts itself, so --layout must be auto");
  }
  if (!options.device.is_cuda() || gpu_count() == 0) {
    throw Error("tune needs a GPU and a CUDA build: the CPU product has no schedules to choose from");
  }
  return options;
}

std::string describe_report(const TuneReport& report) {
  std::string text =
      fmt::format("{:>6}  {:>10}  {:>10}  {:>8}  {:>6}\n", "tokens", "no plan", "tuned", "speed-up", "trials");
  for (const TunedStep& step : report.steps) {
    text += fmt::format("{:>6}  {:>7.3f} ms  {:>7.3f} ms  {:>7.3f}x  {:>6}{}\n", step.tokens,
                        1e3 * step.untuned_seconds, 1e3 * step.tuned_seconds, step.untuned_seconds / step.tuned_seconds,
                        step.trials, step.converged ? "" : "  (out of time)");
    for (const auto& [key, choice] : step.choices) {
      text += fmt::format("        {}: {}\n", describe(key), describe(choice, key.layout));
    }
  }
  return text + fmt::format("Tuned in {:.1f} s. The plan is {}", report.seconds, printable(report.plan.native()));
}

void run_tune(const Arguments& arguments) {
  const bench::StackOptions options = stack_options(arguments);
  TuneOptions tuning = arguments.tuning;
  if (!arguments.quiet) {
    tuning.progress = [](const std::string& line) { std::cerr << line << '\n'; };
    tuning.progress("Loading and packing the projections");
  }
  bench::Stack stack(arguments.model, options);
  tuning.scratch_bytes = stack.scratch_room();
  std::vector<Step> steps;
  steps.reserve(arguments.tokens.size());
  for (const std::int64_t tokens : arguments.tokens) steps.push_back({tokens, stack.matrices()});

  // One candidate may lack what the others do not need: cuBLAS, or memory for scratch.
  std::string last_warning;
  const auto timer = [&](const Plan& plan, std::int64_t tokens) {
    try {
      return stack.seconds(plan, tokens);
    } catch (const bench::DeviceLost&) {
      throw;
    } catch (const Error& error) {
      if (plan.choices.empty()) throw;
      if (last_warning != error.what()) std::cerr << "welter: warning: skipping a candidate: " << error.what() << '\n';
      last_warning = error.what();
      return std::numeric_limits<double>::infinity();
    }
  };
  const TuneReport report = tune(steps, gpu_properties(options.device), timer, tuning);
  print_result(arguments.json ? to_json(report) : describe_report(report));
}

}  // namespace

void add_tune(CLI::App& app) {
  const auto arguments = std::make_shared<Arguments>();
  CLI::App* command =
      app.add_subcommand("tune", "Find the fastest schedules for a model on this GPU, and save the plan");
  command->add_option("bundle", arguments->model, "A bundle or a BF16 model")->required();
  command->add_option("--tokens", arguments->tokens, "Token counts (default: the powers of two up to 1024)")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(std::int64_t{1}, kMostTokens));
  command->add_option("--layout", arguments->layout, "As when the model is loaded (default: auto)")
      ->check(CLI::IsMember({"auto", "palette", "huffman", "block"}));
  command->add_option("--memory", arguments->memory, "A memory budget, as in 11GiB")
      ->expected(1)
      ->allow_extra_args(false);
  command->add_flag("--no-merge", arguments->unmerged, "Keep q, k and v, and gate and up, as separate products");
  command->add_option("--seconds", arguments->tuning.seconds, "The time limit, after loading (default: 240)")
      ->check(CLI::Range(0.001, 1e6));
  command->add_option("--plan", arguments->tuning.plan,
                      "The file to add to (default: this GPU's, in the cache folder)");
  command->add_option("--device", arguments->device, "cuda or cuda:N (default: the first GPU)");
  command->add_option("--threads", arguments->threads, "CPU threads for loading (default: all)")
      ->check(CLI::Range(0, kMostThreads));
  command->add_flag("--json", arguments->json, "Print JSON in place of the table");
  command->add_flag("-q,--quiet", arguments->quiet, "Show no progress");
  command->callback([arguments] { run_tune(*arguments); });
}

}  // namespace welter::cli
