// How the Hopper kernel stores a wide tile's outputs while its consumers go on to the next work item.
//
// A consumer's outputs are exactly as large as a stage of activations. So after an item's last step, the loader lends
// each consumer one stage of that ring. The consumer fills it, and the storing warp empties it and hands it back.
#pragma once

#include "base/cuda/ptx/bulk_copy.cuh"
#include "weights/cuda/gemm/epilogue.cuh"
#include "weights/cuda/sm90/wgmma_block.cuh"

namespace welter::cuda {

/// Returns where an output lies in a stage whose tokens have `width` values each. This is TMA's swizzle.
__device__ __forceinline__ int staged_offset(int token, int column, int width) {
  const int offset = (token * width + column) * sizeof(Bf16);
  return offset ^ (offset / 128 & (width / 8 - 1)) * 16;
}

/// The loader calls this to lend one stage to each consumer.
__device__ __forceinline__ void lend_stages(int consumers, Ring& ring) {
#pragma unroll 1
  for (int consumer = 0; consumer < consumers; ++consumer, ring.advance()) {
    ring.wait_until_empty();
    if (ptx::elect()) ring.full().arrive();
    __syncwarp();
  }
}

template <int Width, int Tokens, bool Follows, class Convert>
__device__ __forceinline__ void fill_stage(std::byte* stage, const ThreadOutputs<Follows>& outputs,
                                           const Accumulator<Tokens>& accumulator, const Convert& convert) {
  const int column = layout::first_row_of(threadIdx.x % layout::kTileThreads) * Width / layout::kTileRows;
  const int token = threadIdx.x % 4 * 2;
  std::byte* firsts[] = {stage + staged_offset(token, column, Width), stage + staged_offset(token + 1, column, Width)};
  outputs.for_pairs(accumulator, [&](int fragment, int second, __nv_bfloat162 pair) {
    simt::store(firsts[second] + fragment * 8 * Width * sizeof(Bf16), 0, convert(pair));
  });
}

/// A consumer calls this to put its outputs into its stage. It waits on the other consumers' stages too, so that it
/// cannot miss a phase of a short ring.
template <class Block, int Tokens>
__device__ __forceinline__ void stage_outputs(const Block& block, const Work& work,
                                              const Accumulator<Tokens>& accumulator, Ring& ring) {
  const auto pass = [&](int stages) {
#pragma unroll 1
    for (; stages > 0; --stages, ring.advance()) {
      ring.wait_until_full();
      block.outputs_staged(ring.stage()).arrive();
    }
  };
  const ThreadOutputs<Block::kFollows> outputs(block.arguments.output, work);
  const int consumer = block.warp / layout::kStrips;
  pass(consumer);
  ring.wait_until_full();
  std::byte* stage = block.memory + block.activations_offset(ring.stage());
  if (outputs.gated()) {
    outputs.with_activation([&](const auto& activate) __attribute__((always_inline)) {
      fill_stage<layout::kTileRows / 2>(stage, outputs, accumulator, activate);
    });
  } else {
    fill_stage<layout::kTileRows>(stage, outputs, accumulator,
                                  [](__nv_bfloat162 pair) { return reinterpret_cast<const std::uint32_t&>(pair); });
  }
  ptx::publish_to_copies();
  pass(block.consumers() - consumer);
}

/// One warp uses this to copy the staged outputs to global memory.
template <class Block>
class OutputStorer {
  static constexpr int kTokens = Block::kTokens;

 public:
  __device__ OutputStorer(const Block& block, const CUtensorMap& map) : block_(block), map_(map) {}

  /// `ring` is the ring of activations.
  __device__ __forceinline__ void store(const Work& work, Ring& ring) {
    ring.skip(work.end_step - work.first_column_tile() * layout::kTileSteps);
    if (!block_.stages_outputs(work)) return;
    if (lane_ == 0 && block_.arguments.output.box_tokens != 0) ptx::prefetch_tensor_map(map_);
#pragma unroll 1
    for (int consumer = 0; consumer < block_.consumers(); ++consumer, ring.advance()) {
      const ptx::Barrier staged = block_.outputs_staged(ring.stage());
      staged.wait(0);
      empty_stage(block_.activations_offset(ring.stage()), work, (work.first_row_tile + consumer) * layout::kTileRows);
      __syncwarp();
      // The lanes also meet in the barrier's next phase, since racecheck sees no order in `__syncwarp` alone.
      staged.arrive(block_.multiplying_warps());
      staged.wait(1);
      __syncwarp();
      ring.empty().arrive_in_block_if(lane_ < block_.multicast_blocks(), lane_, block_.consumers() * layout::kStrips);
    }
  }

 private:
  __device__ __forceinline__ void empty_stage(int stage_offset, const Work& work, int first_row) const {
    const Output& output = block_.arguments.output;
    if (first_row >= work.end_row) return;
    const int halving = ThreadOutputs<Block::kFollows>::gates(output.epilogue) ? 1 : 0;
    const int width = layout::kTileRows >> halving;
    const int first_column = (first_row - work.first_row) >> halving;
    const int tokens = min(work.end_token - work.first_token, kTokens);

    int boxed_tokens = 0;
    if (output.box_tokens != 0) {
      boxed_tokens = Block::kGrouped ? tokens - tokens % kMinTileTokens : tokens;
#pragma unroll 1
      for (int token = lane_ * output.box_tokens; token < boxed_tokens; token += simt::kLanes * output.box_tokens) {
        ptx::store_box(block_.address(stage_offset + token * width * sizeof(Bf16)), map_, first_column,
                       work.first_token + token);
      }
    }
    // The tokens that no box covers are stored one value at a time.
    const unsigned columns = (work.end_row - work.first_row) >> halving;
    Bf16* y = output.y + work.first_token * output.stride + first_column;
#pragma unroll 1
    for (int column = lane_; column < width; column += simt::kLanes) {
      const bool exists = static_cast<unsigned>(first_column + column) < columns;
#pragma unroll 2
      for (int token = boxed_tokens; token < tokens; ++token) {
        ptx::store_if(exists, y + token * output.stride + column,
                      simt::load<Bf16>(block_.memory + stage_offset + staged_offset(token, column, width)));
      }
    }
    ptx::wait_until_boxes_are_read();
  }

  const Block& block_;
  const CUtensorMap& map_;
  const int lane_ = threadIdx.x % simt::kLanes;
};

}  // namespace welter::cuda
