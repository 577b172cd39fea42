// The pieces of work that one block takes in turn.
#pragma once

#include "weights/cuda/gemm/work.cuh"

namespace welter::cuda {

struct WorkList {
  const GemmArguments& arguments;

  /// The grid's x is the rank in a cluster, and y and z together count clusters. If a cohort has several clusters, z
  /// counts the cohorts.
  __device__ static int rank() { return blockIdx.x; }
  __device__ static int cluster() { return blockIdx.z * gridDim.y + blockIdx.y; }
  __device__ int cohort() const { return arguments.partition.cohort_clusters > 1 ? blockIdx.z : cluster(); }
  __device__ int place_in_cohort() const { return arguments.partition.cohort_clusters > 1 ? blockIdx.y : 0; }

  /// Whether the work runs to the end of its rows, so that this block stores its outputs.
  __device__ bool finishes(const Work& work) const { return work.end_step == arguments.matrix.geometry.steps(); }

  /// A warp's position in the block's work. The whole units come first, and then the Stream-K range from its end
  /// backwards, so that the part which another block waits for is done early.
  struct Cursor {
    int whole_unit;
    int range_end;
  };

  __device__ Cursor first_cursor() const { return {cohort(), arguments.partition.range_start(cohort() + 1)}; }

  __device__ bool has_work(const Cursor& cursor) const {
    return cursor.whole_unit < arguments.partition.whole_units ||
           cursor.range_end > arguments.partition.range_start(cohort());
  }

  template <int Tokens, bool MayBeGrouped = false>
  __device__ __forceinline__ Work take_work(Cursor& cursor) const {
    const Partition& partition = arguments.partition;
    const unsigned column_tiles = arguments.matrix.geometry.column_tiles();
    const bool is_whole = cursor.whole_unit < partition.whole_units;
    const int stream_k_unit = is_whole ? 0 : partition.by_column_tiles.divide(cursor.range_end - 1);
    const int unit = is_whole ? cursor.whole_unit : partition.whole_units + stream_k_unit;
    Work work =
        find_work<Tokens, MayBeGrouped>(arguments, unit * partition.cohort_clusters + place_in_cohort(), rank());
    if (is_whole) {
      cursor.whole_unit += partition.cohorts;
    } else {
      const int unit_start = stream_k_unit * column_tiles;
      work.first_step = max(partition.range_start(cohort()) - unit_start, 0) * layout::kTileSteps;
      work.end_step = min((cursor.range_end - unit_start) * layout::kTileSteps, work.end_step);
      cursor.range_end = unit_start;
    }
    return work;
  }
};

}  // namespace welter::cuda
