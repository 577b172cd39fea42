// Which schedules a benchmark times, and their fields as text.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "bench.hpp"

namespace welter::bench {

struct ScheduleField {
  std::string_view name;
  std::int32_t Schedule::*member;
};

inline constexpr std::array<ScheduleField, 6> kScheduleFields = {{{"tile_tokens", &Schedule::tile_tokens},
                                                                  {"tile_rows", &Schedule::tile_rows},
                                                                  {"split", &Schedule::split},
                                                                  {"stages", &Schedule::stages},
                                                                  {"activation_stages", &Schedule::activation_stages},
                                                                  {"blocks", &Schedule::blocks}}};

/// Applies edits such as "kernel=mma,split=2,pdl=1".
Schedule edit_schedule(Schedule schedule, std::string_view edits);

/// "fast" or "batch-invariant". The exact mode imitates an engine's own product, so it is timed from there.
Mode parse_mode(std::string_view name);
std::string_view mode_name(Mode mode);

/// What the layer chooses, launched without PDL.
Schedule plain_choice(const Linear& linear, std::int64_t tokens);

/// Returns the candidates that the options allow, with the default first if it is among them, and then the same with
/// PDL.
std::vector<Schedule> allowed_schedules(const Linear& linear, std::int64_t tokens, const Options& options);

/// Whether two schedules compete for the same row of results.
bool same_family(const Schedule& first, const Schedule& second);

}  // namespace welter::bench
