// The built-in choice of schedules. It depends on a GPU's properties alone, so it can be tested without one.
#pragma once

#include <optional>
#include <vector>

#include "welter/product.hpp"

namespace welter {

/// A supported GPU as schedules find it, with the largest cluster that this process can launch.
const GpuProperties& scheduled_gpu(Device device);

/// Ranking takes up to half a millisecond, and a server meets every count on layers that all differ a little. These
/// round a question, so that many share an answer which does not depend on the one that was asked first.
MatrixInfo representative(MatrixInfo matrix);
std::int64_t representative(std::int64_t tokens);

Schedule best_schedule(const MatrixInfo& matrix, std::int64_t tokens, const GpuProperties& gpu);

/// The best direct schedule of the GPU's own kernel that adds up in_features in this many parts, if there is one. Its
/// outputs are the same at every token count.
std::optional<Schedule> best_schedule_in_parts(const MatrixInfo& matrix, std::int64_t tokens, int parts,
                                               const GpuProperties& gpu);

/// Starts with `best_schedule`.
std::vector<Schedule> promising_schedules(const MatrixInfo& matrix, std::int64_t tokens, const GpuProperties& gpu);

/// A direct schedule that needs no workspace, for `tokens` spread over `groups` experts.
Schedule grouped_schedule(const MatrixInfo& experts, std::int64_t tokens, int groups, const GpuProperties& gpu);

}  // namespace welter
