#pragma once

#include <vector_types.h>

#include "weights/cuda/gemm/arguments.hpp"

namespace welter::cuda {

/// The grid's x counts the blocks of a cluster. The clusters are spread over y and z, each of which has a limit.
inline dim3 grid_of(const Partition& partition) {
  const int layers = partition.cohort_clusters > 1 ? partition.cohorts : ceil_div(partition.cohorts, 65535);
  return {static_cast<unsigned>(partition.blocks_per_item()),
          static_cast<unsigned>(ceil_div(partition.clusters(), layers)), static_cast<unsigned>(layers)};
}

}  // namespace welter::cuda
