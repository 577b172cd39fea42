// How blocks add up the parts of one work item through the workspace, in a fixed order.
#pragma once

#include <cuda/atomic>

#include "weights/cuda/gemm/fragments.cuh"
#include "weights/cuda/gemm/work.cuh"

namespace welter::cuda {

/// The block that has an item's last tile finishes the item. It waits only for blocks
/// that were launched before it, and those hand over their sums before they wait for anything. So the blocks need not
/// all be resident at once.
template <class Block, int Tokens>
class WorkspacePartials {
 public:
  __device__ explicit WorkspacePartials(const Block& block) : block_(block) {}

  __device__ __forceinline__ void hand_over(const Accumulator<Tokens>& accumulator) const {
    accumulator.store(partial(0));
    __syncwarp();
    if (lane() == 0) flag(0).store(block_.arguments.nonce, ::cuda::memory_order_release);
    __syncwarp();
  }

  __device__ __forceinline__ void take_over(Accumulator<Tokens>& accumulator) const {
    wait_for(1);
    accumulator.load(partial(1));
  }

  /// Split-K adds from the first part to the last, as cuBLAS does, so after two or more parts this block's own takes
  /// its turn from memory. Otherwise the earlier parts are added to this block's own. `Batch` goes to `add`.
  template <int... Batch>
  __device__ __forceinline__ void add_earlier_parts(const Work& work, Accumulator<Tokens>& accumulator) const {
    const Partition& partition = block_.arguments.partition;
    const bool takes_turn = is_split() && block_.rank() > 1;
    int parts = 1;
    if (takes_turn) {
      parts = block_.rank();
      accumulator.store(partial(0));
      accumulator = {};
    } else if (!is_split()) {
      const int unit_start = partition.range_start(block_.cohort()) - work.first_column_tile();
      while (partition.range_start(block_.cohort() - parts) > unit_start) ++parts;
    }
    wait_for(parts);
    accumulator.template add<Batch...>(partial(parts), parts + int{takes_turn}, part_warps() * kWarpFragments);
  }

 private:
  using Flag = ::cuda::atomic_ref<std::uint64_t, ::cuda::thread_scope_device>;
  static constexpr int kWarpFragments = Accumulator<Tokens>::kFragments * simt::kLanes;

  __device__ int blocks_per_item() const { return block_.arguments.partition.blocks_per_item(); }
  __device__ static int lane() { return threadIdx.x % simt::kLanes; }
  __device__ bool is_split() const { return block_.arguments.partition.split > 1; }
  /// The parts of a split-K are neighbouring blocks, and those of Stream-K are in consecutive cohorts.
  __device__ int part_warps() const {
    if (is_split()) return block_.multiplying_warps();
    return block_.arguments.partition.cohort_clusters * blocks_per_item() * block_.multiplying_warps();
  }
  /// Returns the index of the warp that has the same place as this one, `before` parts earlier.
  __device__ int warp(int before) const {
    return (block_.cluster() * blocks_per_item() + block_.rank()) * block_.multiplying_warps() + block_.warp -
           before * part_warps();
  }
  __device__ float4* partial(int before) const {
    return reinterpret_cast<float4*>(block_.arguments.partials) + warp(before) * kWarpFragments + lane();
  }
  __device__ Flag flag(int before) const { return Flag(block_.arguments.flags[warp(before)]); }

  __device__ __forceinline__ void wait_for(int parts) const {
#pragma unroll 1
    for (int first_part = 1; first_part <= parts; first_part += simt::kLanes) {
      const Flag awaited = flag(min(first_part + lane(), parts));
      while (!__all_sync(~0U, awaited.load(::cuda::memory_order_acquire) == block_.arguments.nonce)) {
      }
      __syncwarp();
      awaited.store(0, ::cuda::memory_order_relaxed);  // A graph replays this launch with the same nonce.
    }
  }

  const Block& block_;
};

}  // namespace welter::cuda
