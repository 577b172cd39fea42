// The baseline: cuBLASLt at its best.
#pragma once

#include <vector>

#include "trials.hpp"

namespace welter::bench {

/// cuBLAS is sometimes faster on more tokens than were asked for. These are the counts to try, in rising order.
std::vector<std::int64_t> paddings(std::int64_t tokens);

/// Returns a trial of each algorithm that cuBLASLt suggests for the product padded to `row.padded_tokens`. On the CPU
/// there are none.
std::vector<Trial> cublas_trials(const Row& row, const Workload& workload, const Buffer& workspace, const Queue& queue);

}  // namespace welter::bench
