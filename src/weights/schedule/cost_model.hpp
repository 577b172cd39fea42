#pragma once

#include "weights/schedule/generation.hpp"

namespace welter {

/// Estimates how long Hopper's kernel takes for a plain product. The estimate is good for ranking schedules, and not as
/// a measurement. There must be no objection to the schedule.
double fitted_microseconds(const GemmProblem& problem, const Schedule& schedule);

/// The same for the mma.sync kernel, from a count of cycles.
double calculated_microseconds(const GemmProblem& problem, const Schedule& schedule);

}  // namespace welter
