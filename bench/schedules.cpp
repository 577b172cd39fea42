#include "schedules.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <ranges>

#include "welter/error.hpp"

namespace welter::bench {
namespace {

std::int32_t parse_count(std::string_view name, std::string_view text) {
  std::int32_t count = -1;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), count).ptr;
  if (end != text.data() + text.size() || count < 0) {
    throw Error(fmt::format("a schedule's {} is a whole number, not {:?}", name, text));
  }
  return count;
}

void apply_edit(Schedule& schedule, std::string_view edit) {
  const std::string_view name = edit.substr(0, edit.find('='));
  const std::string_view value = edit.substr(std::min(name.size() + 1, edit.size()));
  const auto* field = std::ranges::find(kScheduleFields, name, &ScheduleField::name);
  if (name == "pipeline") {
    schedule.pipeline = parse_pipeline(value);
  } else if (name == "kernel") {
    schedule.kernel = parse_kernel(value);
  } else if (name == "multicast") {
    schedule.multicast = parse_count(name, value) != 0;
  } else if (name == "pdl") {
    schedule.pdl = parse_count(name, value) != 0;
  } else if (name == "adds_in_workspace") {
    schedule.adds_in_workspace = parse_count(name, value) != 0;
  } else if (field != kScheduleFields.end()) {
    schedule.*field->member = parse_count(name, value);
  } else {
    std::string names = "pipeline, kernel, multicast, pdl, adds_in_workspace";
    for (const ScheduleField& known : kScheduleFields) names += fmt::format(", {}", known.name);
    throw Error(fmt::format("a schedule has no field {:?}; its fields are {}", name, names));
  }
}

template <class T>
bool allows(const std::vector<T>& filter, T value) {
  return filter.empty() || std::ranges::find(filter, value) != filter.end();
}

bool is_fused(const Schedule& schedule) { return schedule.pipeline != Pipeline::full_decode; }

std::vector<Schedule> plain_schedules(const Linear& linear, std::int64_t tokens, const Options& options) {
  const MatrixInfo& matrix = linear.info();
  const bool is_control = std::ranges::find(options.layouts, matrix.layout) == options.layouts.end();
  const Schedule built_in = plain_choice(linear, tokens);
  if (!options.device.is_cuda() || linear.options().mode != Mode::fast) return {built_in};
  std::vector<Schedule> schedules;
  if (!options.schedules.empty() && !is_control) {
    for (const std::string& edits : options.schedules) schedules.push_back(edit_schedule(built_in, edits));
    return schedules;
  }
  if (!options.quick || !options.pipelines.empty() || !options.kernels.empty()) {
    schedules = candidate_schedules(matrix, tokens, options.device);
  }
  std::erase(schedules, built_in);
  schedules.insert(schedules.begin(), built_in);
  // A named kernel also runs where the rule does not consider it, and ahead of `full-decode`.
  for (const Kernel kernel : options.kernels) {
    for (const Schedule& schedule : candidate_schedules(matrix, tokens, kernel, options.device)) {
      if (std::ranges::find(schedules, schedule) == schedules.end()) schedules.push_back(schedule);
    }
  }
  if (!options.kernels.empty()) std::stable_partition(schedules.begin(), schedules.end(), is_fused);
  std::erase_if(schedules, [&](const Schedule& schedule) {
    const bool wanted = matrix.layout == Layout::dense ? schedule.pipeline == Pipeline::direct
                                                       : allows(options.pipelines, schedule.pipeline);
    return !wanted || (is_fused(schedule) && !allows(options.kernels, schedule.kernel));
  });
  return schedules;
}

}  // namespace

Mode parse_mode(std::string_view name) {
  for (const Mode mode : {Mode::fast, Mode::batch_invariant}) {
    if (name == mode_name(mode)) return mode;
  }
  throw Error(
      fmt::format("a mode is fast or batch-invariant, not {:?}{}", name,
                  name == "exact" ? ": that one imitates PyTorch, so python/benchmarks/exact.py times it" : ""));
}

std::string_view mode_name(Mode mode) {
  return mode == Mode::fast ? "fast" : mode == Mode::exact ? "exact" : "batch-invariant";
}

Schedule plain_choice(const Linear& linear, std::int64_t tokens) {
  Schedule schedule = linear.schedule({.tokens = tokens});
  schedule.pdl = false;
  return schedule;
}

Schedule edit_schedule(Schedule schedule, std::string_view edits) {
  while (!edits.empty()) {
    const std::string_view edit = edits.substr(0, edits.find(','));
    apply_edit(schedule, edit);
    edits.remove_prefix(std::min(edit.size() + 1, edits.size()));
  }
  return schedule;
}

std::vector<Schedule> allowed_schedules(const Linear& linear, std::int64_t tokens, const Options& options) {
  const std::vector<Schedule> plain = plain_schedules(linear, tokens, options);
  std::vector<Schedule> schedules = plain;
  if (!options.pdl || !options.device.is_cuda()) return schedules;
  for (Schedule twin : plain) {
    if (twin.pdl || !is_fused(twin)) continue;
    twin.pdl = true;
    schedules.push_back(twin);
  }
  return schedules;
}

bool same_family(const Schedule& first, const Schedule& second) {
  return first.pipeline == second.pipeline && first.pdl == second.pdl &&
         (!is_fused(first) || first.kernel == second.kernel);
}

}  // namespace welter::bench
