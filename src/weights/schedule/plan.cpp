#include "welter/plan.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdlib>

#include "bundle/text.hpp"
#include "weights/schedule/fused_plan.hpp"

namespace welter {
namespace {

std::optional<std::filesystem::path> cache_folder() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  if (cache != nullptr && cache[0] == '/') return cache;
  const char* home = std::getenv("HOME");
  if (home != nullptr && home[0] != '\0') return std::filesystem::path(home) / ".cache";
  return std::nullopt;
}

bool overlap(const PlanKey& left, const PlanKey& right) {
  return left.between(1, 1) == right.between(1, 1) && left.fewest_tokens() <= right.tokens &&
         right.fewest_tokens() <= left.tokens;
}

}  // namespace

PlanKey PlanKey::of(const MatrixInfo& matrix, std::int64_t tokens) {
  const auto bucket = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(std::max<std::int64_t>(tokens, 1)));
  return {bucket, matrix.layout, matrix.out_features, matrix.in_features};
}

PlanKey PlanKey::between(std::int64_t first, std::int64_t last) const {
  const bool is_implied = std::has_single_bit<std::uint64_t>(last) && first == last / 2 + 1;
  return {last, layout, out_features, in_features, is_implied ? 0 : first};
}

std::string describe(const PlanKey& key) {
  return fmt::format("{} {}x{}", layout_name(key.layout), key.out_features, key.in_features);
}

std::string describe(const Choice& choice, Layout layout) {
  std::string schedule = describe(choice.schedule, layout);
  if (choice.decode_multiprocessors == 0) return schedule;
  return fmt::format("{}, ahead on {} SMs", schedule, choice.decode_multiprocessors);
}

std::optional<Choice> Plan::find(const MatrixInfo& matrix, std::int64_t tokens, const GpuProperties& properties) const {
  const std::int64_t count = std::max<std::int64_t>(tokens, 1);
  const PlanKey wanted = PlanKey::of(matrix, count).between(count, count);
  const auto found = std::ranges::find_if(choices, [&](const auto& entry) { return overlap(entry.first, wanted); });
  if (found == choices.end()) return std::nullopt;
  const Schedule& schedule = found->second.schedule;
  if (schedule.pipeline != Pipeline::full_decode && objection_to(matrix, schedule, properties)) return std::nullopt;
  return found->second;
}

void Plan::erase(const PlanKey& key) {
  std::map<PlanKey, Choice> kept;
  for (const auto& [old, choice] : choices) {
    if (!overlap(old, key)) {
      kept[old] = choice;
      continue;
    }
    if (old.fewest_tokens() < key.fewest_tokens()) {
      kept[old.between(old.fewest_tokens(), key.fewest_tokens() - 1)] = choice;
    }
    if (old.tokens > key.tokens) kept[old.between(key.tokens + 1, old.tokens)] = choice;
  }
  choices = std::move(kept);
}

std::filesystem::path cached_plan_path(const GpuProperties& gpu) {
  const auto cache = cache_folder();
  if (!cache) throw Error("there is no cache folder for plans: set HOME or XDG_CACHE_HOME, or name a file");
  std::string name = gpu.name;
  std::ranges::replace_if(
      name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '-');
  return *cache / "welter" / "plans" / (name + ".json");
}

Plan load_plan(const GpuProperties& gpu, const std::optional<std::filesystem::path>& path,
               const std::function<void(const std::string&)>& warn) {
  std::error_code unreachable;
  if (!path && !(cache_folder() && exists(cached_plan_path(gpu), unreachable))) return {gpu.name};
  const std::filesystem::path file = path ? *path : cached_plan_path(gpu);
  Plan plan = read_plan(file);
  if (plan.gpu == gpu.name) return plan;
  warn(fmt::format("ignoring the plan {}: it was tuned on {}, and this is {}", bundle::shown(file),
                   bundle::in_quotes(plan.gpu), bundle::in_quotes(gpu.name)));
  return {gpu.name};
}

}  // namespace welter
