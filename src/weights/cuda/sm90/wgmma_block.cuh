// What all warps in a block of the Hopper kernel have in common: its shared memory, its rings and its list of work.
#pragma once

#include "weights/cuda/gemm/fragments.cuh"
#include "weights/cuda/gemm/work_list.cuh"
#include "weights/cuda/sm90/ring.cuh"
#include "weights/cuda/sm90/widths.hpp"

namespace welter::cuda {

template <class TileCode, int Tokens, bool Grouped = false, bool Follows = false>
struct WgmmaBlock : WorkList {
  using Code = TileCode;
  static constexpr bool kFollows = Follows;  ///< See `has_following_kernel`.
  static constexpr int kTokens = Tokens;
  static constexpr bool kGrouped = Grouped;
  static constexpr int kActivationStageBytes = Tokens * kTokenStepBytes;
  static constexpr int kActivationBarriers = kMaxStages * Ring::kStageBarrierBytes;
  static constexpr int kOutputBarriers = kActivationBarriers + kMaxActivationStages * Ring::kStageBarrierBytes;
  static constexpr int kTableBarrier = kOutputBarriers + kMaxActivationStages * ptx::Barrier::kBytes;

  std::byte* memory;
  /// The shuffle proves to the compiler that all lanes have the same value. The compiler keeps the rings in uniform
  /// registers only if it can prove this of every branch that ends a work item. Otherwise the main loop is an eighth
  /// longer.
  const int warp = __shfl_sync(~0U, threadIdx.x / simt::kLanes, 0);

  __device__ ptx::SharedAddress address(int offset) const { return ptx::shared_address(memory) + offset; }
  __device__ int consumers() const { return arguments.partition.consumers; }
  __device__ bool splits_in_cluster() const {
    return !(Grouped && is_wide(Tokens)) && arguments.partition.splits_in_cluster;
  }
  __device__ int multicast_blocks() const {
    return is_wide(Tokens) && !Grouped ? arguments.partition.multicast_blocks : 1;
  }
  __device__ bool multicasts() const { return multicast_blocks() > 1; }

  __device__ int multiplying_warps() const { return consumers() * layout::kStrips; }

  /// Whether the outputs leave through the ring of activations; see wgmma_outputs.cuh.
  __device__ bool stages_outputs(const Work& work) const {
    if constexpr (Grouped) return is_wide(Tokens) && is_wide(work.end_token - work.first_token);
    return is_wide(Tokens) && !splits_in_cluster() && finishes(work);
  }

  __device__ Ring weight_ring() const { return {address(0), arguments.shared.stages}; }
  __device__ Ring activation_ring() const { return {address(kActivationBarriers), arguments.shared.activation_stages}; }
  __device__ ptx::Barrier outputs_staged(int stage) const {
    return {address(kOutputBarriers + stage * ptx::Barrier::kBytes)};
  }
  __device__ ptx::Barrier table_landed() const { return {address(kTableBarrier)}; }
  __device__ ptx::Barrier partials_landed() const { return {address(kTableBarrier + ptx::Barrier::kBytes)}; }
  /// Only the relay kernel has these.
  __device__ ptx::Barrier accumulator_handed(int to_warpgroup) const {
    return {address(kTableBarrier + (2 + to_warpgroup) * ptx::Barrier::kBytes)};
  }

  __device__ WeightStage<Code> weight_stage() const { return {consumers(), arguments.shared.consumer_bytes}; }
  __device__ int weights_offset(int stage) const {
    return arguments.shared.weights + stage * arguments.shared.stage_bytes;
  }
  __device__ int activations_offset(int stage) const {
    return arguments.shared.activations + stage * kActivationStageBytes;
  }

  /// Initialising a barrier takes some 25 ns, and a warp does one at a time. So all consumer warps but the first divide
  /// the barriers among them, while the loaders find their first work.
  __device__ __forceinline__ void init_barriers() const {
    const int warps = consumers() * layout::kStrips;
    const int setters = warps - 1;
    weight_ring().init(setters - warp, setters, Code::kHasTails ? 1 + consumers() : 1, warps * simt::kLanes);
    activation_ring().init(warp - 1, setters, Grouped ? gathering_threads(Tokens) : 1, multicast_blocks() * warps);
    if (is_wide(Tokens) && !splits_in_cluster()) {
#pragma unroll 1
      for (int stage = setters - warp; stage < arguments.shared.activation_stages; stage += setters) {
        outputs_staged(stage).init(warps * simt::kLanes);
      }
    }
    if (warp == 1) table_landed().init(1);
    if (warp == 2) partials_landed().init(1);
    ptx::publish_barriers();
  }
  /// Every warp calls this once. In a multicast pair it also waits for the other block's barriers. Some warps never use
  /// those, but racecheck holds all warps at the cluster's barrier until the last has come to wait there.
  __device__ __forceinline__ void wait_for_barriers() const {
    ptx::wait_for_threads(0, blockDim.x);
    if (multicasts()) ptx::cluster_wait();
  }

  /// Calls `body` with each piece of the block's work in turn. Every warp walks the same list.
  template <class Body>
  __device__ __forceinline__ void for_work(const Body& body) const {
    if constexpr (Grouped) {
#pragma unroll 1
      for (int item = cluster(); item < arguments.partition.whole_units; item += arguments.partition.cohorts) {
        const Work work = find_work<Tokens>(arguments, item, rank());
        if (work.first_token >= work.end_token) break;  // The host knows only an upper bound on the items.
        body(work);
        __syncwarp();
      }
    } else {
#pragma unroll 1
      for (Cursor cursor = first_cursor(); has_work(cursor);) {
        const Work work = take_work<Tokens>(cursor);
        if (work.first_token < work.end_token) body(work);
        __syncwarp();
      }
    }
  }
};

}  // namespace welter::cuda
