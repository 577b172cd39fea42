#include "bench/bench.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <memory>

#include "base/synthetic.hpp"
#include "bench/model_cases.hpp"
#include "bench/schedules.hpp"
#include "commands.hpp"
#include "options.hpp"
#include "welter/error.hpp"

namespace welter::cli {
namespace {

struct Arguments {
  bench::Options options;
  std::string model;
  std::string device;
  std::vector<std::string> shapes;
  std::vector<std::string> tokens;
  std::vector<std::string> kinds = {"gaussian"};
  std::vector<std::string> layouts = {"palette", "huffman"};
  std::vector<std::string> modes = {"fast"};
  std::vector<std::string> pipelines;
  std::vector<std::string> kernels;
};

std::vector<bench::Case> choose_cases(const Arguments& arguments, Device device) {
  std::vector<bench::Shape> shapes;
  for (const auto& group : parse_each("--shape", arguments.shapes, bench::parse_shapes)) {
    shapes.insert(shapes.end(), group.begin(), group.end());
  }
  if (!arguments.model.empty()) return bench::model_cases(arguments.model, shapes);
  if (shapes.empty()) shapes = bench::parse_shapes(device.is_cuda() ? "large" : "4096x4096");
  std::vector<bench::Case> cases;
  for (const std::string& kind : arguments.kinds) {
    for (const bench::Shape shape : shapes) cases.push_back(bench::synthetic_case(kind, shape));
  }
  return cases;
}

void run_bench(const Arguments& arguments) {
  bench::Options options = arguments.options;
  options.device = parse_device(arguments.device);
  options.layouts = parse_each("--layout", arguments.layouts, parse_layout);
  options.modes = parse_each("--mode", arguments.modes, bench::parse_mode);
  options.pipelines = parse_each("--pipeline", arguments.pipelines, parse_pipeline);
  options.kernels = parse_each("--kernel", arguments.kernels, parse_kernel);
  parse_each("--schedule", options.schedules, [](const std::string& edits) { return bench::edit_schedule({}, edits); });
  options.tokens = parse_tokens(arguments.tokens);
  if (options.tokens.empty()) {
    options.tokens =
        options.device.is_cuda() ? std::vector<std::int64_t>{1, 8, 32, 64, 128, 1024} : std::vector<std::int64_t>{1, 8};
  }
  options.cases = choose_cases(arguments, options.device);
  if (const int failures = bench::run(options); failures != 0) {
    throw Error(fmt::format("{} of the benchmark's rows failed", failures));
  }
}

}  // namespace

void add_bench(CLI::App& app) {
  const auto arguments = std::make_shared<Arguments>();
  bench::Options& options = arguments->options;
  CLI::App* command = app.add_subcommand("bench", "Time products from compressed weights against cuBLAS");
  const auto add_list = [&](const char* flag, auto& values, const char* help) {
    return command->add_option(flag, values, help)->delimiter(',')->allow_extra_args(false);
  };
  auto* model = command->add_option("bundle", arguments->model,
                                    "A bundle or a model: time its own matrices, or with --shape tile them");
  add_list("--shape", arguments->shapes, "NxK, or a group: large, small or odd (default: large; on a CPU, 4096x4096)");
  add_list("--tokens", arguments->tokens,
           "Counts, or ranges as in 16:1024:16 (default: 1,8,32,64,128,1024; on a CPU, 1,8)");
  add_list("--weights", arguments->kinds, "Kinds of synthetic weights (default: gaussian)")
      ->check(CLI::IsMember(std::vector<std::string>(kWeightKinds.begin(), kWeightKinds.end())))
      ->excludes(model);
  add_list("--layout", arguments->layouts, "Layouts to time beside dense (default: palette,huffman)");
  auto* pipelines = add_list("--pipeline", arguments->pipelines, "Only these pipelines");
  auto* kernels = add_list("--kernel", arguments->kernels, "Only these fused kernels: wgmma, mma");
  auto* schedules =
      command
          ->add_option("--schedule", options.schedules, "Time the default schedule with edits, as in split=2,stages=4")
          ->allow_extra_args(false)
          ->excludes(pipelines, kernels);
  add_list("--mode", arguments->modes, "Modes to time: fast, batch-invariant (default: fast)")
      ->excludes(pipelines, kernels, schedules);
  command->add_flag("--cutlass", options.cutlass, "Compare with CUTLASS's mma.sync GEMM in place of cuBLAS");
  command->add_flag("--pdl", options.pdl, "Time each schedule with programmatic dependent launch too");
  auto* quick =
      command->add_flag("--quick", options.quick, "Only the built-in rule and cuBLAS, in short turns: for many counts");
  auto* sweep = command->add_flag("--sweep", options.sweep, "Tune on other weights first, then time the winners");
  auto* reuse = command->add_flag("--reuse", options.reuse, "Also time one copy of the weights, used again and again");
  auto* energy = command->add_flag("--energy", options.energy, "Measure the board's energy, for over 2 s a row");
  command->add_flag("--once", options.once, "Launch and check each schedule once, with no graph: for a profiler")
      ->excludes(quick, sweep, reuse, energy);
  command->add_option("--device", arguments->device, "cpu, cuda or cuda:N (default: the first GPU, if there is one)");
  command->add_option("--threads", options.threads, "Threads of the CPU product (default: all)")
      ->check(CLI::Range(0, kMostThreads));
  command->add_flag("--json", options.json, "Print JSON in place of the table");
  command->add_option("--output", options.output, "Also write the JSON to this new file");
  command->callback([arguments] { run_bench(*arguments); });
}

}  // namespace welter::cli
