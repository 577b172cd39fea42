#pragma once

#include "welter/product.hpp"

namespace welter {

/// Roughly how long a fused kernel takes on an H100. It is good for ranking schedules, not for quoting.
/// The schedule must be free of objections. `groups` is 0 for a plain product.
double estimated_microseconds(const MatrixInfo& matrix, std::int64_t tokens, int groups, const Schedule& schedule,
                              const GpuProperties& gpu);

}  // namespace welter
