// How Hopper's kernel runs a stack of experts.
#pragma once

#include <vector>

#include "weights/schedule/generation.hpp"

namespace welter {

/// Returns a schedule for each size of tile that fits. None of them cuts in_features.
std::vector<Schedule> experts_schedules(const GemmProblem& problem);

/// Hopper's `Generation::grouped_schedule`.
Schedule best_experts_schedule(const GemmProblem& problem);

}  // namespace welter
