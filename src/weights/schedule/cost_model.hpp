#pragma once

#include "welter/product.hpp"

namespace welter {

/// Estimates how long a fused kernel takes on an H100. The estimate is good for ranking schedules, and not as a
/// measurement. There must be no objection to the schedule. `groups` is 0 for a plain product.
double estimated_microseconds(const MatrixInfo& matrix, std::int64_t tokens, int groups, const Schedule& schedule,
                              const GpuProperties& gpu);

}  // namespace welter
