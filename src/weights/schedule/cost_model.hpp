#pragma once

#include "weights/schedule/generation.hpp"

namespace welter {

/// Estimates how long a fused kernel takes on an H100. The estimate is good for ranking schedules, and not as a
/// measurement. There must be no objection to the schedule. `groups` is 0 for a plain product.
double estimated_microseconds(const MatrixInfo& matrix, std::int64_t tokens, int groups, const Schedule& schedule,
                              const GpuProperties& gpu);

/// The same for the mma.sync kernel, from a count of cycles.
double calculated_microseconds(const GemmProblem& problem, const Schedule& schedule);

}  // namespace welter
