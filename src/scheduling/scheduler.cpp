// The one place that chooses between a plan and the built-in rule, and that remembers the choice.
#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <tuple>

#include "scheduling/fused_plan.hpp"
#include "scheduling/schedule_rule.hpp"
#include "welter/linear.hpp"

namespace welter {
namespace {

/// Enough for every count up to 8,192 on eight kinds of matrix, in about 15 MB.
constexpr std::size_t kMostRemembered = 1 << 16;

std::int64_t leading_bits(std::int64_t value, int bits) {
  const int dropped = std::max(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(value))) - bits, 0);
  return value >> dropped << dropped;
}

/// A model's layers differ a little in sizes that only the rule's estimate of time reads. Rounding those gives them one
/// answer, which does not depend on the layer that asked first.
MatrixInfo representative(MatrixInfo matrix) {
  matrix.packed_bytes = leading_bits(matrix.packed_bytes, 8);
  matrix.patches = leading_bits(matrix.patches, 1);
  matrix.verbatim_tiles = leading_bits(matrix.verbatim_tiles, 1);
  return matrix;
}

auto key_of(const MatrixInfo& matrix, std::int64_t tokens, Mode mode, int parts) {
  return std::tuple(tokens, matrix.packed_bytes, matrix.max_tile_bytes, matrix.out_features, matrix.in_features,
                    matrix.table_bytes, matrix.patches, matrix.verbatim_tiles, matrix.layout, mode, parts);
}

/// A plan's entry was tuned at one count, and stands for others too. Wide tiles shrink to hold just those.
Schedule narrowed(Schedule schedule, Layout layout, std::int64_t tokens) {
  if (schedule.pipeline == Pipeline::full_decode || !cuda::is_wide(schedule.tile_tokens)) return schedule;
  const std::int64_t each = ceil_div(tokens, ceil_div<std::int64_t>(tokens, schedule.tile_tokens));
  const int width = cuda::wgmma_widths(multiplied_layout(layout, schedule.pipeline)).fitting(each);
  if (cuda::is_wide(width)) schedule.tile_tokens = width;
  return schedule;
}

Scheduler::Route choose(const MatrixInfo& matrix, std::int64_t tokens, Mode mode, int parts, const Plan& plan,
                        Device device) {
  if (mode == Mode::batch_invariant) return {schedule_in_parts(matrix, tokens, 1, device).value(), {}};
  if (mode == Mode::exact) {
    const auto fused = parts == 0 ? std::nullopt : schedule_in_parts(matrix, tokens, parts, device);
    return {fused.value_or(Schedule{.pipeline = Pipeline::full_decode}), {}};
  }
  const auto planned = device.is_cuda() && tokens > 0 ? plan.find(matrix, tokens, scheduled_gpu(device)) : std::nullopt;
  if (planned && planned->decode_multiprocessors == 0) return {narrowed(planned->schedule, matrix.layout, tokens), {}};
  return {default_schedule(matrix, tokens, device), planned};
}

}  // namespace

struct Scheduler::State {
  Device device;
  Plan plan;
  std::mutex mutex{};
  std::map<decltype(key_of({}, 0, {}, 0)), Route> remembered{};
};

Scheduler::Scheduler(Device device, Plan plan) : state_(new State{device, std::move(plan)}) {}

Scheduler::~Scheduler() = default;

Device Scheduler::device() const { return state_->device; }

Plan Scheduler::plan() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->plan;
}

void Scheduler::follow(Plan plan) {
  const std::scoped_lock lock(state_->mutex);
  state_->plan = std::move(plan);
  state_->remembered.clear();
}

Scheduler::Route Scheduler::route(const MatrixInfo& matrix, std::int64_t tokens, Mode mode, int parts) const {
  // The CPU has nothing to remember, and a forked process must not meet a lock that another thread held.
  if (!state_->device.is_cuda()) return choose(matrix, tokens, mode, parts, {}, state_->device);
  const MatrixInfo alike = representative(matrix);
  const auto key = key_of(alike, tokens, mode, parts);
  const std::scoped_lock lock(state_->mutex);
  auto& remembered = state_->remembered;
  if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  if (remembered.size() == kMostRemembered) remembered.clear();
  Route route = choose(alike, tokens, mode, parts, state_->plan, state_->device);
  route.alone.pdl = route.alone.pipeline == Pipeline::direct;
  return remembered[key] = route;
}

struct ExactSchedules::State {
  std::mutex mutex;
  std::map<std::pair<std::int64_t, bool>, int> parts;
};

ExactSchedules::ExactSchedules() : state_(std::make_unique<State>()) {}

ExactSchedules::~ExactSchedules() = default;

void ExactSchedules::set(std::int64_t tokens, bool has_bias, int parts) {
  const std::scoped_lock lock(state_->mutex);
  state_->parts[{tokens, has_bias}] = parts;
}

std::optional<int> ExactSchedules::find(std::int64_t tokens, bool has_bias) const {
  const std::scoped_lock lock(state_->mutex);
  const auto found = state_->parts.find({tokens, has_bias});
  return found == state_->parts.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace welter
