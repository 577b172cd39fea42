// The two ways in which blocks of the Hopper kernel add up one item. Both add in a fixed order, warp by warp.
#pragma once

#include <cuda/atomic>

#include "weights/cuda/gemm/epilogue.cuh"
#include "weights/cuda/sm90/wgmma_block.cuh"

namespace welter::cuda {

/// Split-K within a cluster. The blocks own the item's squares in turn. Each warp sends its squares to their owners,
/// into the memory that was the rings, and then adds up and stores those of its rows that its own block owns.
template <class Block, int Tokens>
__device__ __forceinline__ void reduce_split_k(const Block& block, const Work& work,
                                               const Accumulator<Tokens>& accumulator) {
  constexpr int kSquares = Accumulator<Tokens>::kSquares;
  constexpr int kSquareBytes = simt::kLanes * sizeof(float4);
  const unsigned split = block.arguments.partition.split;
  const int rank = block.rank();
  if (threadIdx.x == 0) {
    const unsigned owned = (block.consumers() * layout::kStrips * kSquares + split - 1 - rank) / split;
    block.partials_landed().arrive_expecting(owned * (split - 1) * kSquareBytes);
  }
  const ThreadOutputs outputs(block.arguments.output, work);
  ptx::cluster_meet();

  // The parts of a square lie side by side in its owner's memory, from that many places before the square's own.
  const int first_offset =
      SharedPlan::kTable + (block.warp * kSquares * simt::kLanes + threadIdx.x % simt::kLanes) * sizeof(float4);
  const int first_owner = block.warp * kSquares % split;
  int owner = first_owner;
#pragma unroll
  for (int square = 0; square < kSquares; ++square) {
    ptx::send(accumulator.square(square), owner, owner == rank,
              block.address(first_offset + (square - owner + rank) * kSquareBytes), block.partials_landed());
    owner = owner + 1 == split ? 0 : owner + 1;
  }
  block.partials_landed().wait(0);

  constexpr int kBatch = kSquares > 4 ? 4 : (kSquares + 1) / 2;
#pragma unroll 1
  for (int first = rank - first_owner + (rank < first_owner ? split : 0); first < kSquares; first += kBatch * split) {
    Accumulator<8 * kBatch> total;
#pragma unroll 2
    for (int part = 0; part < split; ++part) {
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        const int square = first + index * split < kSquares ? first + index * split : first;
        total.add_square(index,
                         simt::load<float4>(block.memory + first_offset + (square - rank + part) * kSquareBytes));
      }
    }
    outputs.store(total, first, split, kSquares);
  }
}

/// Stream-K, through the workspace. The block with an item's last tile finishes it. It waits only for blocks that were
/// launched before it, and they hand over before they wait for anything, so not all need be resident at once.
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
    const int job_start = partition.share_start(block_.gang()) - work.first_column_tile();
    int parts = 1;
    while (partition.share_start(block_.gang() - parts) > job_start) ++parts;
    wait_for(parts);
    accumulator.add(partial(parts), parts, gang_warps() * kWarpSquares);
  }

 private:
  using Flag = ::cuda::atomic_ref<std::uint64_t, ::cuda::thread_scope_device>;
  static constexpr int kWarpSquares = Accumulator<kTokens>::kSquares * simt::kLanes;

  __device__ static int lane() { return threadIdx.x % simt::kLanes; }
  __device__ int block_warps() const { return block_.consumers() * layout::kStrips; }
  __device__ int gang_warps() const {
    return block_.arguments.partition.gang_clusters * block_.arguments.partition.sharers * block_warps();
  }
  /// The warp that has this one's place, that many gangs before.
  __device__ int warp(int before) const {
    return (block_.cluster() * block_.arguments.partition.sharers + block_.rank()) * block_warps() + block_.warp -
           before * gang_warps();
  }
  __device__ float4* partial(int before) const {
    return reinterpret_cast<float4*>(block_.arguments.partials) + warp(before) * kWarpSquares + lane();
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
