// `welter doctor`.
#include <fmt/ranges.h>

#include <algorithm>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>

#include "base/driver.hpp"
#include "base/synthetic.hpp"
#include "base/text.hpp"
#include "check.hpp"
#include "commands.hpp"
#include "terminal.hpp"
#include "tune/plan_file.hpp"
#include "weights/cpu/kernels.hpp"
#include "weights/linear/cublas.hpp"
#include "weights/schedule/schedule.hpp"
#include "welter/linear.hpp"

namespace welter::cli {
namespace {

struct Finding {
  std::string subject;
  std::string text;
  bool is_problem = false;
};

using Findings = std::vector<Finding>;

/// Adds what `look` returns as a finding, or what it throws as a problem. Returns whether all was well.
bool examine(Findings& findings, const std::string& subject, const std::function<std::string()>& look) {
  try {
    findings.push_back({subject, look()});
  } catch (const Error& error) {
    findings.push_back({subject, error.what(), true});
  }
  return !findings.back().is_problem;
}

std::string cuda_release(int version) { return fmt::format("CUDA {}.{}", version / 1000, version % 1000 / 10); }

Buffer copy_to(Device device, std::span<const std::byte> bytes, const Queue& queue) {
  Buffer buffer(bytes.size(), device);
  copy_bytes(bytes, buffer.data(), queue);
  synchronize(queue);
  return buffer;
}

/// Multiplies by the first rows of the identity, so that each output must be one weight, bit for bit.
Schedule try_product(Layout layout, std::int64_t tokens, const Queue& queue) {
  constexpr std::int64_t kSide = 512;
  constexpr Bf16 kOne = 0x3f80;
  const std::vector<Bf16> weights = synthetic_weights("gaussian", kSide, kSide, 1);
  std::vector<Bf16> inputs(tokens * kSide);
  for (std::int64_t token = 0; token < tokens; ++token) inputs[token * kSide + token] = kOne;
  const Buffer dense = copy_to(queue.device, std::as_bytes(std::span(weights)), queue);
  const Buffer x = copy_to(queue.device, std::as_bytes(std::span(inputs)), queue);
  const Buffer y = copy_to(queue.device, x.span(), queue);

  const PackedMatrix matrix({dense.as<Bf16>(), kSide, kSide}, layout, LayoutPolicy::forced, queue);
  const Product product{x.as<Bf16>(), y.as<Bf16>(), tokens};
  const Linear linear(matrix.view(), queue.device);
  const Buffer workspace(linear.workspace_bytes(tokens), queue.device);
  linear.multiply(product, workspace.span(), queue);
  const Buffer outputs = copy_to(Device::cpu(), y.span(), queue);
  for (std::int64_t index = 0; index < tokens * kSide; ++index) {
    if (outputs.as<Bf16>()[index] != weights[index % kSide * kSide + index / kSide]) {
      throw Error(fmt::format("{} tokens times a {} matrix came out wrong. Do not use this device, and report this",
                              tokens, layout_name(layout)));
    }
  }
  return linear.schedule(product);
}

std::string try_kernels(Device device) {
  Schedule schedule;
  for (const Layout layout : {Layout::huffman, Layout::palette}) {
    for (const std::int64_t tokens : {200, 1}) schedule = try_product(layout, tokens, {device});
  }
  return fmt::format("{} kernels; test products are right",
                     device.is_cuda() ? kernel_name(schedule.kernel) : cpu::best_kernels().name);
}

std::string describe_gpu(const GpuProperties& gpu) {
  std::string text = fmt::format("{}, sm_{}, {} SMs, {:.0f} GB", gpu.name, gpu.compute_capability, gpu.multiprocessors,
                                 static_cast<double>(gpu.memory_bytes) / 1e9);
  if (gpu.compute_capability < 80) throw Error(text + ". Welter needs sm_80 (Ampere) or later: run on the CPU");
  return text;
}

std::string describe_plan(const GpuProperties& gpu) {
  const Plan plan = load_plan(gpu, std::nullopt, [](const std::string& why) { throw Error(why); });
  if (plan.choices.empty()) return "none, so the built-in rule is used. `welter tune BUNDLE` makes one";
  return fmt::format("{} entries in {}", plan.choices.size(), cached_plan_path(gpu).native());
}

/// PyTorch brings its own cuBLAS, so it is no problem if there is none here.
std::string describe_cublas() {
#ifdef WELTER_HAS_CUDA
  try {
    const std::size_t version = cublas_version();
    return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  } catch (const Error& error) {
    return std::string(error.what()) + ". Under PyTorch, its own is used";
  }
#else
  return "not used";
#endif
}

/// Wrong kernels are not worth timing, so this stops at the first problem.
void check_thoroughly(Findings& findings, const std::string& name, Device device) {
  const auto passes = [&](const std::string& step, Layout layout, std::string (*look)(Layout, Device)) {
    const std::string subject = fmt::format("{} {} {}", name, layout_name(layout), step);
    std::cerr << "welter: running the " << subject << '\n';
    return examine(findings, subject, [&] { return look(layout, device); });
  };
  for (const Layout layout : all_layouts()) {
    if (!passes("check", layout, check_layout)) return;
  }
  if (!examine(findings, name + " cache check", [&] { return check_cache(device); })) return;
  for (const Layout layout : {Layout::palette, Layout::huffman}) {
    if (!passes("timing", layout, measure_gain)) return;
  }
}

Findings examine_machine(bool is_thorough) {
  const DriverStatus driver = driver_status();
  const std::string build = built_with_cuda() ? "built with " + cuda_release(driver.built_version) : "a CPU-only build";
  Findings findings = {{"welter", WELTER_VERSION ", " + build}};
  examine(findings, "cpu", [] { return try_kernels(Device::cpu()); });
  if (!driver.problem.empty()) {
    if (is_thorough) check_thoroughly(findings, "cpu", Device::cpu());
    // A machine with no driver at all is taken to have no GPU, which is no fault.
    findings.push_back({"driver", driver.problem, driver.driver_version != 0});
    return findings;
  }
  findings.push_back({"driver", "supports " + cuda_release(driver.driver_version)});
  findings.push_back({"cublas", describe_cublas()});
  for (int index = 0; index < gpu_count(); ++index) {
    const Device device = Device::cuda(index);
    const std::string name = fmt::format("cuda:{}", index);
    if (!examine(findings, name, [&] { return describe_gpu(gpu_properties(device)); })) continue;
    examine(findings, name + " kernel", [&] { return try_kernels(device); });
    examine(findings, name + " plan", [&] { return describe_plan(gpu_properties(device)); });
    if (is_thorough) check_thoroughly(findings, name, device);
  }
  return findings;
}

struct DoctorArguments {
  bool json = false;
  bool check = false;
  std::vector<std::tuple<std::string, std::string, bool>> more;
};

void run_doctor(const DoctorArguments& arguments) {
  Findings findings = examine_machine(arguments.check);
  for (const auto& [subject, text, is_problem] : arguments.more) findings.push_back({subject, text, is_problem});
  std::vector<std::string> lines;
  nlohmann::ordered_json json;
  const int width = arguments.check ? 24 : 16;
  for (const auto& [subject, text, is_problem] : findings) {
    lines.push_back(printable(fmt::format("{:<{}}{}{}", subject, width, is_problem ? "PROBLEM: " : "", text)));
    json[subject] = {{"found", printable(text)}, {"problem", is_problem}};
  }
  print_result(arguments.json ? json.dump() : fmt::format("{}", fmt::join(lines, "\n")));
  if (const auto problems = std::ranges::count_if(findings, &Finding::is_problem); problems != 0) {
    throw Error(fmt::format("problems found: {}", problems));
  }
}

}  // namespace

void add_doctor(CLI::App& app) {
  const auto arguments = std::make_shared<DoctorArguments>();
  CLI::App* command = app.add_subcommand("doctor", "Check the driver, the GPUs and the kernels, and say what to do");
  command->add_flag("--json", arguments->json, "Print JSON in place of the table");
  command->add_flag("--check", arguments->check,
                    "Also test the kernels thoroughly and time them, on each GPU or else on the CPU");
  // The Python package passes its own findings through this option. The empty group hides it from the help.
  command->add_option("--finding", arguments->more)->group("");
  command->callback([arguments] { run_doctor(*arguments); });
}

}  // namespace welter::cli
