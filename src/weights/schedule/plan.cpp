#include "welter/plan.hpp"

#include <algorithm>
#include <bit>

#include "weights/schedule/launch_config.hpp"

namespace welter {
namespace {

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

}  // namespace welter
