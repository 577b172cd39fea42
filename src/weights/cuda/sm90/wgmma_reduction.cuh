// How the blocks of a cluster add up the parts of one work item, in a fixed order.
#pragma once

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

}  // namespace welter::cuda
