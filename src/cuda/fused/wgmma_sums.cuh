// The two ways in which blocks of the Hopper kernel add up one item. Both add in a fixed order, warp by warp, and
// return whether this warp now holds final sums.
#pragma once

#include <cuda/atomic>

#include "cuda/fused/wgmma_block.cuh"

namespace welter::cuda {

/// A split within a cluster. Each warp sends its sums to the one block that owns its strip, into the memory that was
/// the rings.
template <class Code, int Tokens>
__device__ __forceinline__ bool sum_split(const WgmmaBlock<Code, Tokens>& block, Sums<Tokens>& sums) {
  constexpr int kWarpSquares = Sums<Tokens>::kSquares * layout::kLanes;
  const unsigned split = block.arguments.partition.split;
  const unsigned strip = block.warp;
  const int owner = strip % split;
  const float4* parts = reinterpret_cast<const float4*>(block.memory + SharedPlan::kTable) +
                        (strip - owner) * kWarpSquares + threadIdx.x % layout::kLanes;

  if (threadIdx.x == 0) {
    const unsigned owned_strips = (block.teams() * layout::kStrips + split - 1 - block.rank()) / split;
    block.sums_landed().arrive_expecting(owned_strips * split * kWarpSquares * sizeof(float4));
  }
  ptx::cluster_meet();
  const ptx::SharedAddress own_part = ptx::in_block(ptx::shared_address(parts + block.rank() * kWarpSquares), owner);
  const ptx::SharedAddress landed = ptx::in_block(block.sums_landed().address, owner);
#pragma unroll
  for (int index = 0; index < Sums<Tokens>::kSquares; ++index) {
    ptx::send(own_part + index * layout::kLanes * sizeof(float4), sums.square(index), landed);
  }
  if (owner != block.rank()) return false;
  block.sums_landed().wait(0);
  sums = {};
  sums.add(parts, split, kWarpSquares);
  return true;
}

/// Even shares, through the workspace. The block with the item's last tile finishes it. It waits only for blocks that
/// were launched before it, and they hand over before they wait for anything, so not all need be resident at once.
template <class Code, int Tokens>
__device__ __forceinline__ bool sum_shares(const WgmmaBlock<Code, Tokens>& block, const Work& work,
                                           Sums<Tokens>& sums) {
  using Flag = ::cuda::atomic_ref<std::uint64_t, ::cuda::thread_scope_device>;
  constexpr int kWarpSquares = Sums<Tokens>::kSquares * layout::kLanes;
  const FusedArguments& arguments = block.arguments;
  const Partition& partition = arguments.partition;
  const bool finishes = work.end_column_tile == arguments.matrix.geometry.column_tiles();
  if (finishes && work.first_column_tile == 0) return true;

  const int lane = threadIdx.x % layout::kLanes;
  const int block_warps = block.teams() * layout::kStrips;
  const int cluster_warps = partition.sharers * block_warps;
  const int warp = block.cluster() * cluster_warps + block.rank() * block_warps + block.warp;
  float4* own_sums = reinterpret_cast<float4*>(arguments.partial_sums) + warp * kWarpSquares + lane;
  if (!finishes) {
    sums.store(own_sums);
    __syncwarp();
    if (lane == 0) Flag(arguments.flags[warp]).store(arguments.nonce, ::cuda::memory_order_release);
    return false;
  }

  const int item_start = partition.share_start(block.cluster()) - work.first_column_tile;
  int parts = 1;
  while (partition.share_start(block.cluster() - parts) > item_start) ++parts;
  for (int first_part = 1; first_part <= parts; first_part += layout::kLanes) {
    const Flag flag(arguments.flags[warp - min(first_part + lane, parts) * cluster_warps]);
    while (!__all_sync(~0U, flag.load(::cuda::memory_order_acquire) == arguments.nonce)) {
    }
    __syncwarp();
    flag.store(0, ::cuda::memory_order_relaxed);  // A graph replays this launch with the same nonce.
  }
  sums.add(own_sums - parts * cluster_warps * kWarpSquares, parts, cluster_warps * kWarpSquares);
  return true;
}

}  // namespace welter::cuda
