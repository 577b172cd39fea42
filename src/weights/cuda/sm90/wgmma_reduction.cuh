// The two ways in which blocks of the Hopper kernel add up the parts of one work item. Both add in a fixed order.
#pragma once

#include <cuda/atomic>

#include "weights/cuda/gemm/epilogue.cuh"
#include "weights/cuda/sm90/wgmma_block.cuh"

namespace welter::cuda {

/// Split-K within a cluster. The item's fragments are assigned to the blocks round-robin. Each warp sends its fragments
/// to their owners, into the shared memory that held the rings. It then adds up and stores those fragments of its rows
/// that its own block owns.
template <class Block, int Tokens>
__device__ __forceinline__ void reduce_split_k(const Block& block, const Work& work,
                                               const Accumulator<Tokens>& accumulator) {
  constexpr int kFragments = Accumulator<Tokens>::kFragments;
  constexpr int kFragmentBytes = simt::kLanes * sizeof(float4);
  const unsigned split = block.arguments.partition.split;
  const int rank = block.rank();
  if (threadIdx.x == 0) {
    const unsigned owned = (block.consumers() * layout::kStrips * kFragments + split - 1 - rank) / split;
    block.partials_landed().arrive_expecting(owned * (split - 1) * kFragmentBytes);
  }
  const ThreadOutputs<Block::kFollows> outputs(block.arguments.output, work);
  ptx::cluster_sync();

  // The parts of a fragment lie side by side in its owner's memory, starting as many places before the fragment's own
  // index as the owner's rank.
  const int first_offset =
      SharedOffsets::kTable + (block.warp * kFragments * simt::kLanes + threadIdx.x % simt::kLanes) * sizeof(float4);
  const int first_owner = block.warp * kFragments % split;
  int owner = first_owner;
#pragma unroll
  for (int fragment = 0; fragment < kFragments; ++fragment) {
    ptx::send(accumulator.fragment(fragment), owner, owner == rank,
              block.address(first_offset + (fragment - owner + rank) * kFragmentBytes), block.partials_landed());
    owner = owner + 1 == split ? 0 : owner + 1;
  }
  block.partials_landed().wait(0);

  constexpr int kBatch = kFragments > 4 ? 4 : (kFragments + 1) / 2;
#pragma unroll 1
  for (int first = rank - first_owner + (rank < first_owner ? split : 0); first < kFragments; first += kBatch * split) {
    Accumulator<8 * kBatch> total;
#pragma unroll 2
    for (int part = 0; part < split; ++part) {
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        const int fragment = first + index * split < kFragments ? first + index * split : first;
        total.add_fragment(index,
                           simt::load<float4>(block.memory + first_offset + (fragment - rank + part) * kFragmentBytes));
      }
    }
    outputs.store(total, first, split, kFragments);
  }
}

/// Stream-K, through the workspace. The block that has an item's last tile finishes the item. It waits only for blocks
/// that were launched before it, and those hand over their sums before they wait for anything. So the blocks need not
/// all be resident at once.
template <class Block>
class StreamKPartials {
  static constexpr int kTokens = Block::kTokens;

 public:
  __device__ explicit StreamKPartials(const Block& block) : block_(block) {}

  __device__ __forceinline__ void hand_over(const Accumulator<kTokens>& accumulator) const {
    accumulator.store(partial(0));
    __syncwarp();
    if (lane() == 0) flag(0).store(block_.arguments.nonce, ::cuda::memory_order_release);
    __syncwarp();
  }

  __device__ __forceinline__ void take_over(Accumulator<kTokens>& accumulator) const {
    wait_for(1);
    accumulator.load(partial(1));
  }

  __device__ __forceinline__ void add_earlier_parts(const Work& work, Accumulator<kTokens>& accumulator) const {
    const Partition& partition = block_.arguments.partition;
    const int unit_start = partition.range_start(block_.cohort()) - work.first_column_tile();
    int parts = 1;
    while (partition.range_start(block_.cohort() - parts) > unit_start) ++parts;
    wait_for(parts);
    accumulator.add(partial(parts), parts, cohort_warps() * kWarpFragments);
  }

 private:
  using Flag = ::cuda::atomic_ref<std::uint64_t, ::cuda::thread_scope_device>;
  static constexpr int kWarpFragments = Accumulator<kTokens>::kFragments * simt::kLanes;

  __device__ static int lane() { return threadIdx.x % simt::kLanes; }
  __device__ int block_warps() const { return block_.consumers() * layout::kStrips; }
  __device__ int cohort_warps() const {
    return block_.arguments.partition.cohort_clusters * block_.arguments.partition.multicast_blocks * block_warps();
  }
  /// Returns the index of the warp that has the same place as this one, `before` cohorts earlier.
  __device__ int warp(int before) const {
    return (block_.cluster() * block_.arguments.partition.multicast_blocks + block_.rank()) * block_warps() +
           block_.warp - before * cohort_warps();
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
