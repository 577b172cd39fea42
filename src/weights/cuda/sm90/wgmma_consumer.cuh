// The consumer warpgroups of the Hopper kernel, which decode weights in registers and multiply by them.
#pragma once

#include <utility>

#include "base/cuda/ptx/wgmma.cuh"
#include "weights/cuda/gemm/partials.cuh"
#include "weights/cuda/sm90/wgmma_outputs.cuh"
#include "weights/cuda/sm90/wgmma_reduction.cuh"

namespace welter::cuda {

template <class Block>
class WgmmaConsumer {
  using Code = typename Block::Code;
  static constexpr int kTokens = Block::kTokens;

 public:
  __device__ explicit WgmmaConsumer(const Block& block)
      : block_(block), weights_(block.weight_ring()), activations_(block.activation_ring()) {}

  __device__ __forceinline__ void run() {
    block_.for_work([&](const Work& work) __attribute__((always_inline)) {
      if constexpr (Block::kGrouped) {
        run_expert<kTokens>(work);
      } else {
        run_plain(work);
      }
    });
  }

 private:
  using Decoder = layout::TileDecoder<Code>;

  __device__ __forceinline__ void run_plain(const Work& work) {
    const WorkspacePartials<Block, kTokens> partials(block_);
    const bool continues = work.first_step > 0 && !block_.splits_in_cluster();
    const bool chained = block_.arguments.partition.chained;
    Accumulator<kTokens> accumulator;
    if (continues && chained) partials.take_over(accumulator);
    multiply(work, accumulator);
    // The activations have arrived, so the previous kernel has finished with the output, the bias and the workspace.
    if (block_.splits_in_cluster()) return reduce_split_k(block_, work, accumulator);
    if (!block_.finishes(work)) return partials.hand_over(accumulator);
    if (continues && !chained) partials.add_earlier_parts(work, accumulator);
    store(work, accumulator);
  }

  /// Picks the narrowest width that holds the expert's tokens. Each width is a separate loop in the kernel, so `dense`
  /// and `block` have only the powers of two. Below 64 tokens, a narrower loop would only wait for the memory.
  template <int Tokens>
  __device__ __forceinline__ void run_expert(const Work& work) {
    constexpr int kNarrower = Code::kRanked ? Tokens - kExpertWidthStep : Tokens / 2;
    if constexpr (is_wide(kTokens) && kNarrower >= 64) {
      if (work.end_token - work.first_token <= kNarrower) return run_expert<kNarrower>(work);
    }
    Accumulator<Tokens> accumulator;
    if constexpr (is_wide(kTokens)) {
      multiply_tile_by_tile(work, accumulator);
    } else {
      multiply(work, accumulator);
      if (block_.splits_in_cluster()) return reduce_split_k(block_, work, accumulator);
    }
    if constexpr (Block::kFollows) scale_tokens(block_.arguments.scales, work, accumulator);
    store(work, accumulator);
  }

  template <int Tokens>
  __device__ __forceinline__ void store(const Work& work, const Accumulator<Tokens>& accumulator) {
    if constexpr (is_wide(Tokens)) {
      stage_outputs(block_, work, accumulator, activations_);
    } else {
      ThreadOutputs<Block::kFollows>(block_.arguments.output, work).store(accumulator);
    }
  }

  /// Waits for the work's first tile. Returns a function that makes a decoder for the ring's current tile.
  __device__ __forceinline__ auto tile_opener(const Work& work) {
    const layout::Sections& matrix = block_.arguments.matrix;
    const int thread = threadIdx.x % layout::kTileThreads;
    const layout::DecodeTable table{block_.memory + SharedOffsets::kTable, matrix.table.offset_mask};
    const WeightStage<Code> parts = block_.weight_stage();
    const int place = work.row_tile(consumer(), matrix.geometry) - work.row_tile(0, matrix.geometry);
    // Unless they are pinned, the compiler computes these again for each tile.
    const int low = ptx::pinned(block_.weights_offset(0) + parts.low(place));
    const int codes = ptx::pinned(block_.weights_offset(0) + parts.codes(place));
    const int tail = ptx::pinned(block_.weights_offset(0) + parts.tail(place));
    const int rows = block_.weights_offset(0) + parts.rows(place);
    const auto stage = [this] { return block_.memory + weights_.stage() * block_.arguments.shared.stage_bytes; };

    if constexpr (Code::kHasTable) block_.table_landed().wait(0);
    weights_.wait_until_full();
    layout::ThreadPalettes palettes{};
    if constexpr (Code::kRanked) {  // The palettes arrive with the first tile.
      palettes = simt::load<layout::ThreadPalettes>(stage() + rows, thread / layout::kRowThreads);
    }
    return [=, this] {
      return Decoder({stage() + low, stage() + codes, stage() + tail, stage() + rows}, thread, palettes, table);
    };
  }

  /// Up to about 192 tokens, this loop is bound by how fast one warp gets through it, at some four cycles an
  /// instruction and thirty a branch. So it has few branches, and starts each load well before its use.
  template <int Tokens>
  __device__ __forceinline__ void multiply(const Work& work, Accumulator<Tokens>& accumulator) {
    const auto open = tile_opener(work);
    in_use_ = {};
    Decoder decoder = open();
    pin(accumulator);
    ptx::wgmma_fence();
    // Work that starts at a tile's second step multiplies the first step too and discards the result, since a branch
    // would serialise the wgmma instructions.
    int steps = work.end_step - work.first_column_tile() * layout::kTileSteps;
    const int restart = work.first_step % layout::kTileSteps == 0 ? 0 : steps;
    WeightFragments second;
#pragma unroll 1
    for (;; steps -= layout::kTileSteps) {
      WeightFragments first(decoder.decode(0));
      const layout::StepWeights next = decoder.decode(1);
      pin(first);
      activations_.wait_until_full();
      multiply_step(first, true, accumulator);
      second = WeightFragments(next);
      pin(second);
      release_weights();
      if (steps <= layout::kTileSteps) break;
      weights_.wait_until_full_with(activations_);
      decoder = open();
      multiply_step(second, steps != restart, accumulator);
    }
    finish_last_tile(steps, second, steps != restart, accumulator);
  }

  /// Like `multiply`, but no wgmma stays in flight from one iteration to the next; the other consumer fills the gap.
  /// For a wgmma in flight, ptxas reserves registers throughout the kernel, and there are not enough of them for a
  /// third such loop.
  template <int Tokens>
  __device__ __forceinline__ void multiply_tile_by_tile(const Work& work, Accumulator<Tokens>& accumulator) {
    const auto open = tile_opener(work);
    Decoder decoder = open();
    WeightFragments first(decoder.decode(0));
    layout::StepWeights next = decoder.decode(1);
    WeightFragments second;
    pin(accumulator);
    int steps = work.end_step;
#pragma unroll 1
    for (;; steps -= layout::kTileSteps) {
      pin(first);
      activations_.wait_until_full();
      in_use_ = start_step(first, true, accumulator);
      second = WeightFragments(next);
      pin(second);
      release_weights();
      if (steps <= layout::kTileSteps) break;
      weights_.wait_until_full_with(activations_);
      decoder = open();
      multiply_step(second, true, accumulator);
      first = WeightFragments(decoder.decode(0));
      next = decoder.decode(1);
      pin(first);
      ptx::wgmma_wait<0>();
      release_activations(in_use_);
    }
    finish_last_tile(steps, second, true, accumulator);
  }

  template <int Tokens>
  __device__ __forceinline__ void finish_last_tile(int steps, WeightFragments& second, bool adds,
                                                   Accumulator<Tokens>& accumulator) {
    finish_products(accumulator);
    if (steps == 1) return;
    activations_.wait_until_full();
    multiply_step(second, adds, accumulator);
    finish_products(accumulator);
  }

  template <int Tokens>
  __device__ __forceinline__ void finish_products(Accumulator<Tokens>& accumulator) {
    ptx::wgmma_wait<0>();
    release_activations(std::exchange(in_use_, {}));
    pin(accumulator);
  }

  template <int Tokens>
  __device__ __forceinline__ static void pin(Accumulator<Tokens>& accumulator) {
#pragma unroll
    for (float& value : accumulator.values) ptx::pin(value);
  }
  __device__ __forceinline__ static void pin(WeightFragments& fragments) {
#pragma unroll
    for (int index = 0; index < 4 * kStepSlices; ++index) ptx::pin(fragments.slices[index / 4][index % 4]);
  }

  /// Leaves the step's wgmma instructions in flight, so that they overlap the decoding of the next step.
  template <int Tokens>
  __device__ __forceinline__ void multiply_step(WeightFragments& fragments, bool adds,
                                                Accumulator<Tokens>& accumulator) {
    const ptx::Barrier empty = start_step(fragments, adds, accumulator);
    ptx::wgmma_wait<1>();
    release_activations(std::exchange(in_use_, empty));
  }

  /// Returns the barrier at which to release the step's activations.
  template <int Tokens>
  __device__ __forceinline__ ptx::Barrier start_step(WeightFragments& fragments, bool adds,
                                                     Accumulator<Tokens>& accumulator) {
    // One instruction may name no more registers than a thread starts with, and the experts' threads start with 128.
    constexpr int kBoxTokens = Block::kGrouped && Tokens > 192 ? Tokens / 2 : box_tokens(Tokens);
    const std::uint32_t descriptor = first_descriptor_ + activations_.stage() * (Block::kActivationStageBytes / 16);
    ptx::wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < kStepSlices; ++slice) {
#pragma unroll
      for (int token = 0; token < Tokens; token += kBoxTokens) {
        ptx::wgmma<kBoxTokens>(accumulator.values + token / 2, fragments.slices[slice],
                               descriptor + slice * ptx::kDescriptorSlice + token * kTokenStepBytes / 16,
                               adds || slice > 0);
      }
    }
    ptx::wgmma_commit();
    const ptx::Barrier empty = activations_.empty();
    activations_.advance();
    return empty;
  }

  /// Every lane arrives, since each has read the stage: compute-sanitizer cannot follow one lane arriving for the
  /// others.
  __device__ __forceinline__ void release_weights() {
    weights_.empty().arrive();
    weights_.advance();
  }

  __device__ __forceinline__ void release_activations(ptx::Barrier empty) const {
    empty.arrive_in_block_if(empty.address != 0 && partner_ >= 0, partner_);
  }

  __device__ int consumer() const { return block_.warp / layout::kStrips; }
  __device__ static int lane() { return threadIdx.x % simt::kLanes; }

  const Block& block_;
  Ring weights_;
  Ring activations_;
  // The rank of the block that this lane tells when the warp has finished with a stage of activations, or -1.
  const int partner_ = ptx::pinned(lane() >= block_.multicast_blocks() ? -1
                                   : block_.splits_in_cluster()        ? block_.rank()
                                                                       : lane());
  const std::uint32_t first_descriptor_ = ptx::activation_descriptor(block_.address(block_.activations_offset(0)));
  ptx::Barrier in_use_{};  // This is the `empty` barrier of the stage that the wgmma in flight still reads.
};

}  // namespace welter::cuda
