// Budgets, plans and tuning.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/driver.hpp"
#include "binding.hpp"
#include "load/budget.hpp"
#include "tune/plan_file.hpp"
#include "tune/tune.hpp"

namespace welter::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;

const GpuProperties& gpu_at(int cuda_index) { return gpu_properties(Device{cuda_index}); }

void bind_budgets(nb::module_& module) {
  module.def("parse_bytes", &parse_bytes, "text"_a);
  module.def("slot_reserve_bytes", &slot_reserve_bytes, "weights"_a);
  module.def(
      "choose_layouts",
      [](const std::vector<std::tuple<std::int64_t, std::int64_t, bool>>& matrices, std::int64_t other_bytes,
         std::int64_t budget_bytes) {
        std::vector<MatrixSizes> sizes;
        sizes.reserve(matrices.size());
        for (const auto& [palette, huffman, multiplied] : matrices) sizes.push_back({palette, huffman, multiplied});
        nb::list names;
        for (const Layout layout : choose_layouts(sizes, other_bytes, budget_bytes)) names.append(layout_name(layout));
        return names;
      },
      "matrices"_a, "other_bytes"_a, "budget_bytes"_a);
}

void bind_plan_types(nb::module_& module) {
  nb::class_<Choice>(module, "Choice")
      .def(nb::init<Schedule, std::int32_t>(), "schedule"_a, "decode_multiprocessors"_a)
      .def_prop_ro("schedule", [](const Choice& choice) { return choice.schedule; })
      .def_ro("decode_multiprocessors", &Choice::decode_multiprocessors);
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<>())
      .def("__len__", [](const Plan& plan) { return plan.choices.size(); })
      .def_prop_ro("decodes_ahead",
                   [](const Plan& plan) {
                     return std::ranges::any_of(plan.choices,
                                                [](const auto& entry) { return entry.second.decode_multiprocessors; });
                   })
      .def_prop_ro("shapes",
                   [](const Plan& plan) {
                     nb::set names;
                     for (const auto& [key, choice] : plan.choices) names.add(describe(key));
                     return names;
                   })
      .def(
          "set",
          [](Plan& plan, const MatrixInfo& matrix, std::int64_t tokens, const Choice& choice) {
            plan.choices[PlanKey::of(matrix, tokens)] = choice;
          },
          "matrix"_a, "tokens"_a, "choice"_a);
  module.def(
      "cached_plan_path", [](const std::string& gpu_name) { return cached_plan_path({gpu_name}); }, "gpu_name"_a);
  module.def("cache_folder", &cache_folder);
  module.def("driver_version", [] { return driver_status().driver_version; });
  module.def("read_plan", &read_plan, "path"_a);
  module.def(
      "load_plan",
      [](int cuda_index, const std::optional<Path>& path, const std::function<void(const std::string&)>& warn) {
        return load_plan(gpu_at(cuda_index), path, warn);
      },
      "cuda_index"_a, "path"_a.none(), "warn"_a);
}

std::string tune_steps(const std::vector<std::pair<std::int64_t, std::vector<MatrixInfo>>>& products, int cuda_index,
                       const nb::callable& timer, const std::optional<Path>& plan, double seconds,
                       std::size_t scratch_bytes, const std::function<void(const std::string&)>& progress) {
  std::vector<Step> steps;
  steps.reserve(products.size());
  for (const auto& [tokens, matrices] : products) steps.push_back({tokens, matrices});
  const auto time_copy = [&](const Plan& trial, std::int64_t tokens) {
    return nb::cast<double>(timer(Plan(trial), tokens));
  };
  return to_json(tune(steps, gpu_at(cuda_index), time_copy, {plan, seconds, scratch_bytes, progress}));
}

}  // namespace

void bind_plans(nb::module_& module) {
  bind_budgets(module);
  bind_plan_types(module);
  module.attr("MOST_SCRATCH_BYTES") = kMostScratchBytes;
  module.def("scratch_bytes", &scratch_bytes, "matrix"_a, "pipeline"_a);
  module.def(
      "candidate_choices",
      [](const MatrixInfo& matrix, std::int64_t tokens, int cuda_index) {
        return candidate_choices(matrix, tokens, gpu_at(cuda_index));
      },
      "matrix"_a, "tokens"_a, "cuda_index"_a);
  module.def("tune", &tune_steps, "steps"_a, "cuda_index"_a, "timer"_a, "plan"_a.none(), "seconds"_a, "scratch_bytes"_a,
             "progress"_a);
}

}  // namespace welter::python
