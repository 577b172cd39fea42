// Consumer warpgroups that take turns on the same 64 rows, so that they decode in parallel and still add in plain
// order.
#pragma once

#include "base/cuda/ptx/wgmma.cuh"
#include "weights/cuda/sm90/relay.hpp"
#include "weights/cuda/sm90/wgmma_reduction.cuh"

namespace welter::cuda {

/// The warpgroups take the column tiles in turn. Each decodes its tile into registers, takes the accumulator from the
/// one before it, multiplies, and hands the accumulator on. The first warpgroup always has the last tile, and finishes
/// the work as a block's only consumer would.
template <class Block>
class RelayConsumer {
  using Code = typename Block::Code;
  static constexpr int kTokens = Block::kTokens;
  using Tile = layout::PerStep<WeightFragments>;

 public:
  __device__ RelayConsumer(const Block& block, const Work& work)
      : block_(block),
        work_(work),
        weights_(block.weight_ring()),
        activations_(block.activation_ring()),
        palettes_(matrix().template thread_palettes<Code>(work.row_tile(0, matrix().geometry), thread())) {}

  /// Each warp that calls `Block::init_barriers` calls this too, for one warpgroup's barrier.
  __device__ __forceinline__ static void init_barrier(const Block& block) {
    static_assert(kRelayWarpgroups == layout::kStrips - 1);
    block.accumulator_handed(block.warp - 1).init(layout::kTileThreads);
  }

  __device__ __forceinline__ void run() {
    const int turns = work_.end_column_tile() - work_.first_column_tile();
    int turn = static_cast<unsigned>(turns - 1 - warpgroup() + kRelayWarpgroups) % kRelayWarpgroups;
#pragma unroll 1
    for (int earlier = 0; earlier < turn; ++earlier) skip_turn();
    block_.wait_for_barriers();
    if constexpr (Code::kHasTable) block_.table_landed().wait(0);

    Accumulator<kTokens> accumulator;
#pragma unroll 1
    for (; turn < turns; turn += kRelayWarpgroups) {
      const int step = (work_.first_column_tile() + turn) * layout::kTileSteps;
      if (step >= work_.first_step && step + layout::kTileSteps <= work_.end_step) [[likely]] {
        take_turn(turn > 0, turn + 1 < turns, accumulator);
      } else {
        take_short_turn(step, turn > 0, turn + 1 < turns, accumulator);
      }
#pragma unroll
      for (int other = 1; other < kRelayWarpgroups; ++other) skip_turn();
    }

    if (warpgroup() > 0) {
      // The cluster barrier in `reduce_split_k` counts every thread.
      if (block_.splits_in_cluster()) ptx::cluster_sync();
    } else if (follows_engine(block_.arguments.output.epilogue)) {
      finish(WgmmaBlock<Code, kTokens, false, true>{{block_.arguments}, block_.memory}, accumulator);
    } else {
      finish(block_, accumulator);
    }
  }

 private:
  template <class Finishing>
  __device__ __forceinline__ void finish(const Finishing& block, const Accumulator<kTokens>& accumulator) const {
    if (block.splits_in_cluster()) return reduce_split_k(block, work_, accumulator);
    ThreadOutputs<Finishing::kFollows>(block.arguments.output, work_).store(accumulator);
  }

  __device__ const layout::Sections& matrix() const { return block_.arguments.matrix; }
  __device__ int warpgroup() const { return static_cast<unsigned>(block_.warp) / layout::kStrips; }
  __device__ static int thread() { return threadIdx.x % layout::kTileThreads; }

  __device__ __forceinline__ void skip_turn() {
    weights_.advance();
    activations_.advance();
    activations_.advance();
  }

  /// All that can be done without the accumulator is done before it is taken, or after it is handed on.
  __device__ __forceinline__ void take_turn(bool follows, bool is_followed, Accumulator<kTokens>& accumulator) {
    Tile tile;
    decode_tile(tile);
    const Ring first = activations_;
    activations_.advance();
    const Ring second = activations_;
    activations_.advance();
    const std::uint32_t descriptors[] = {descriptor(first), descriptor(second)};
    second.wait_until_full_with(first);
    if (follows) take_over(accumulator);
    multiply<layout::kTileSteps>(tile.data(), descriptors, accumulator);
    if (is_followed) hand_over(accumulator);
    release(first);
    release(second);
  }

  /// The work may start at a tile's second step, and may end with a tile's first.
  __device__ __forceinline__ void take_short_turn(int step, bool follows, bool is_followed,
                                                  Accumulator<kTokens>& accumulator) {
    Tile tile;
    decode_tile(tile);
    if (follows) take_over(accumulator);
#pragma unroll
    for (int index = 0; index < layout::kTileSteps; ++index) {
      if (step + index >= work_.end_step) break;
      activations_.wait_until_full();
      __syncwarp();  // One lane releases the stage, and a skipped step has no `wgmma` at which it waits for the others.
      const std::uint32_t own = descriptor(activations_);
      if (step + index >= work_.first_step) multiply<1>(&tile[index], &own, accumulator);
      release(activations_);
      activations_.advance();
    }
    if (is_followed) hand_over(accumulator);
  }

  __device__ __forceinline__ void decode_tile(Tile& fragments) {
    const WeightStage<Code> parts{1, block_.arguments.shared.consumer_bytes};
    const std::byte* stage = block_.memory + block_.weights_offset(weights_.stage());
    const layout::DecodeTable table{block_.memory + SharedOffsets::kTable, matrix().table.offset_mask};
    weights_.wait_until_full();
    layout::TileDecoder<Code> decoder({stage + parts.low(0), stage + parts.codes(0), stage + parts.tail(0)}, thread(),
                                      palettes_, table);
#pragma unroll
    for (int step = 0; step < layout::kTileSteps; ++step) {
      fragments[step] = WeightFragments(decoder.decode(step));
#pragma unroll
      for (int index = 0; index < 4 * kStepSlices; ++index) ptx::pin(fragments[step].slices[index / 4][index % 4]);
    }
    weights_.empty().arrive();
    weights_.advance();
  }

  __device__ __forceinline__ std::uint32_t descriptor(const Ring& activations) const {
    return ptx::activation_descriptor(block_.address(block_.activations_offset(0))) +
           activations.stage() * (Block::kActivationStageBytes / 16);
  }

  /// After a branch here, the compiler would keep the descriptors out of uniform registers, and delay each `wgmma`.
  __device__ __forceinline__ void release(const Ring& activations) const {
    activations.empty().arrive_in_block_if(threadIdx.x % simt::kLanes == 0, block_.rank());
  }

  template <int Steps>
  __device__ __forceinline__ static void multiply(WeightFragments* fragments, const std::uint32_t* descriptors,
                                                  Accumulator<kTokens>& accumulator) {
#pragma unroll
    for (float& value : accumulator.values) ptx::pin(value);
    ptx::wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < Steps * kStepSlices; ++slice) {
      ptx::wgmma<kTokens>(accumulator.values, fragments[slice / kStepSlices].slices[slice % kStepSlices],
                          descriptors[slice / kStepSlices] + slice % kStepSlices * ptx::kDescriptorSlice, 1);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
#pragma unroll
    for (float& value : accumulator.values) ptx::pin(value);
  }

  /// The accumulator waits at the end of the block's shared memory.
  __device__ __forceinline__ float4* waiting_place() const {
    constexpr int kWarpValues = Accumulator<kTokens>::kFragments * simt::kLanes;
    return reinterpret_cast<float4*>(block_.memory + block_.arguments.shared.total_bytes) -
           (thread() / simt::kLanes + 1) * kWarpValues + thread() % simt::kLanes;
  }

  __device__ __forceinline__ void take_over(Accumulator<kTokens>& accumulator) {
    block_.accumulator_handed(warpgroup()).wait(phase_);
    phase_ ^= 1;
    accumulator.load(waiting_place());
  }

  /// Every thread arrives. With one arrival for each warp, or with a numbered barrier, racecheck sees no order.
  __device__ __forceinline__ void hand_over(const Accumulator<kTokens>& accumulator) const {
    accumulator.store(waiting_place());
    block_.accumulator_handed((warpgroup() == 0 ? kRelayWarpgroups : warpgroup()) - 1).arrive();
  }

  const Block& block_;
  const Work& work_;
  Ring weights_;
  Ring activations_;
  const layout::ThreadPalettes palettes_;
  std::uint32_t phase_ = 0;  // Of the barrier at which this warpgroup waits for the accumulator.
};

}  // namespace welter::cuda
