// `welter tune`.
#include <fmt/core.h>

#include <iostream>
#include <memory>

#include "base/text.hpp"
#include "commands.hpp"
#include "load/budget.hpp"
#include "options.hpp"
#include "terminal.hpp"
#include "tune/plan_file.hpp"
#include "tune/tune.hpp"
#include "welter/bundle.hpp"

namespace welter::cli {
namespace {

struct TuneArguments {
  std::string model;
  std::vector<std::string> tokens = {"1", "2", "4", "8", "16", "32", "64", "128", "256", "512", "1024"};
  std::string layout = "auto";
  std::vector<std::string> memory;
  std::string device = "cuda";
  TuneOptions tuning;
  int threads = 0;
  bool unmerged = false;
  bool json = false;
  bool quiet = false;
};

ModelOptions model_options(const TuneArguments& arguments) {
  ModelOptions options{.device = parse_device(arguments.device), .threads = arguments.threads};
  options.merges = !arguments.unmerged;
  if (arguments.layout != "auto") options.layout = parse_layout(arguments.layout);
  for (const std::int64_t bytes : parse_each("--memory", arguments.memory, parse_bytes)) options.memory_bytes = bytes;
  if (options.memory_bytes && arguments.layout != "auto") {
    throw CLI::ValidationError("--memory", "a budget chooses the layouts itself, so --layout must be auto");
  }
  options.skipped = [](const std::string& why) {
    std::cerr << "welter: warning: skipping a candidate: " << why << '\n';
  };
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

void run_tune(const TuneArguments& arguments) {
  TuneOptions tuning = arguments.tuning;
  if (!arguments.quiet) tuning.progress = [](const std::string& line) { std::cerr << line << '\n'; };
  const TuneReport report =
      tune_model(arguments.model, parse_tokens(arguments.tokens), model_options(arguments), tuning);
  print_result(arguments.json ? to_json(report) : describe_report(report));
}

}  // namespace

void add_tune(CLI::App& app) {
  const auto arguments = std::make_shared<TuneArguments>();
  CLI::App* command =
      app.add_subcommand("tune", "Find the fastest schedules for a model on this GPU, and save the plan");
  command->add_option("bundle", arguments->model, "A bundle or a BF16 model")->required();
  command->add_option("--tokens", arguments->tokens, "Token counts or ranges (default: the powers of two up to 1024)")
      ->delimiter(',')
      ->allow_extra_args(false);
  std::vector<std::string> layouts = {"auto"};
  for (const Layout layout : all_layouts()) {
    if (layout != Layout::dense) layouts.emplace_back(layout_name(layout));
  }
  command->add_option("--layout", arguments->layout, "As when the model is loaded (default: auto)")
      ->check(CLI::IsMember(layouts));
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
