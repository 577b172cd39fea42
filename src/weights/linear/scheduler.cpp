// The one place that chooses between a plan and the built-in rule, and that remembers the rule's answers.
#include <map>
#include <mutex>
#include <tuple>

#include "weights/schedule/rule.hpp"
#include "weights/schedule/schedule.hpp"
#include "welter/linear.hpp"

namespace welter {
namespace {

/// This is enough for every token count up to 8,192 on fifty kinds of matrix, and takes about 10 MB.
constexpr std::size_t kMostRemembered = 1 << 16;

auto key_of(const MatrixInfo& matrix, std::int64_t tokens, Mode mode, int parts) {
  return std::tuple(tokens, matrix.packed_bytes, matrix.max_tile_bytes, matrix.out_features, matrix.in_features,
                    matrix.table_bytes, matrix.patches, matrix.verbatim_tiles, matrix.layout, mode, parts);
}

/// A plan's entry was tuned at one token count, and serves others too. A wide tile shrinks to the narrowest that holds
/// these tokens in as many tiles.
Schedule narrowed(Schedule schedule, Layout resident, std::int64_t tokens) {
  if (schedule.pipeline == Pipeline::full_decode || !cuda::is_wide(schedule.tile_tokens)) return schedule;
  const Generation& generation = generation_of(schedule.kernel);
  const Layout layout = multiplied_layout(resident, schedule.pipeline);
  const auto each = static_cast<int>(ceil_div(tokens, ceil_div<std::int64_t>(tokens, schedule.tile_tokens)));
  int width = round_up(each, cuda::kMinTileTokens);
  while (width < schedule.tile_tokens && !generation.has_tile_width(layout, width)) width += cuda::kMinTileTokens;
  if (cuda::is_wide(width)) schedule.tile_tokens = width;
  return schedule;
}

Schedule by_rule(const MatrixInfo& matrix, std::int64_t tokens, Mode mode, int parts, Device device) {
  if (mode == Mode::batch_invariant) return schedule_in_parts(matrix, tokens, 1, device).value();
  if (mode == Mode::exact) {
    const auto fused = parts == 0 ? std::nullopt : schedule_in_parts(matrix, tokens, parts, device);
    return fused.value_or(Schedule{.pipeline = Pipeline::full_decode});
  }
  return default_schedule(matrix, tokens, device);
}

}  // namespace

struct Scheduler::State {
  Device device;
  Plan plan;
  std::mutex mutex{};
  std::map<decltype(key_of({}, 0, {}, 0)), Schedule> remembered{};

  Schedule ruled(const MatrixInfo& matrix, std::int64_t tokens, Mode mode, int parts) {
    const auto key = key_of(matrix, tokens, mode, parts);
    if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
    if (remembered.size() == kMostRemembered) remembered.clear();
    return remembered[key] = by_rule(matrix, tokens, mode, parts, device);
  }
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
  ++revision_;
}

Scheduler::Route Scheduler::route(const MatrixInfo& matrix, std::int64_t tokens, Mode mode, int parts) const {
  // The CPU has nothing to remember, and a forked process must not wait for a lock that another thread held.
  if (!state_->device.is_cuda()) return {by_rule(matrix, tokens, mode, parts, state_->device), {}};
  const std::scoped_lock lock(state_->mutex);
  const bool follows_plan = mode == Mode::fast && tokens > 0 && !state_->plan.choices.empty();
  const auto planned = follows_plan ? state_->plan.find(matrix, tokens, scheduled_gpu(state_->device)) : std::nullopt;
  Route route = planned && planned->decode_multiprocessors == 0
                    ? Route{narrowed(planned->schedule, matrix.layout, tokens), {}}
                    : Route{state_->ruled(representative(matrix), representative(tokens), mode, parts), planned};
  route.alone.pdl = route.alone.pipeline == Pipeline::direct;
  return route;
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
  ++revision_;
}

std::optional<int> ExactSchedules::find(std::int64_t tokens, bool has_bias) const {
  const std::scoped_lock lock(state_->mutex);
  const auto found = state_->parts.find({tokens, has_bias});
  return found == state_->parts.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace welter
