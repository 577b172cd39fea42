// The built-in rule, which picks a good schedule without tuning. It is a pure function of the matrix's description, the
// token count and a GPU's properties, so it can be tested without a GPU.
#pragma once

#include <optional>
#include <vector>

#include "weights/schedule/generation.hpp"

namespace welter {

/// Every sensible schedule of a pipeline and a generation's kernel, in the order of the cost model's estimates.
std::vector<Schedule> ranked_schedules(const GemmProblem& problem, Pipeline pipeline, const Generation& generation);

/// Ranking takes up to half a millisecond, and a server sees every token count on layers that all differ a little.
/// These two round the rule's arguments, so that one answer serves many products, whichever of them came first.
MatrixInfo representative(MatrixInfo matrix);
std::int64_t representative(std::int64_t tokens);

Schedule best_schedule(const MatrixInfo& matrix, std::int64_t tokens, const GpuProperties& gpu);

/// A generation's `grouped_schedule`. Choosing takes longer than a launch, so each thread remembers its answers.
Schedule best_grouped_schedule(const GemmProblem& problem, const Generation& generation);

/// The best direct schedule that adds up in_features in this many consecutive parts, if there is one. All such
/// schedules give a token the same output, however many other tokens are in the product.
std::optional<Schedule> best_schedule_in_parts(const MatrixInfo& matrix, std::int64_t tokens, int parts,
                                               const GpuProperties& gpu);

/// The schedules that are worth timing, of every pipeline and kernel that applies. The first is `best_schedule`.
std::vector<Schedule> promising_schedules(const MatrixInfo& matrix, std::int64_t tokens, const GpuProperties& gpu);

/// The schedules of one kernel that are worth timing, whichever kernel the rule takes. The direct ones come first, and
/// they differ in their tiles, stages and splits. There are none if the GPU cannot run that kernel.
std::vector<Schedule> kernel_schedules(const GemmProblem& problem, const Generation& generation);

}  // namespace welter
