// The warps that fill the ring of activations for experts. TMA cannot gather rows, so each thread copies chunks.
#pragma once

#include "base/cuda/ptx/ampere.cuh"
#include "weights/cuda/sm90/wgmma_block.cuh"

namespace welter::cuda {

template <class Block>
class TokenGatherer {
 public:
  __device__ explicit TokenGatherer(const Block& block) : block_(block), ring_(block.activation_ring()) {}

  __device__ __forceinline__ void run() {
    block_.wait_for_barriers();
    // A block with no work waits too, or this launch could end before the previous one.
    ptx::wait_for_previous_kernel();
    block_.for_work([&](const Work& work) {
      gather(work);
      if (block_.splits_in_cluster()) ptx::cluster_sync();
    });
    ptx::wait_for_all_copies();
  }

 private:
  static constexpr int kThreads = gathering_threads(Block::kTokens);
  static constexpr int kTokenChunks = kTokenStepBytes / kChunkBytes;
  static constexpr int kTokensAtOnce = kThreads / kTokenChunks;
  static constexpr int kTurns = Block::kTokens / kTokensAtOnce;
  static_assert(kTokensAtOnce % 8 == 0, "a thread's tokens all have the same swizzle");

  /// The rows of absent tokens keep their old contents, which affect only outputs that are never stored.
  __device__ __forceinline__ void gather(const Work& work) {
    const GemmArguments& arguments = block_.arguments;
    const int chunk = threadIdx.x % kTokenChunks;
    const int own_token = threadIdx.x % kThreads / kTokenChunks;
    const int tokens = min(work.end_token - work.first_token, Block::kTokens);
    const int tokens_on = tokens - own_token;
    const auto stride_chunks = static_cast<unsigned>(arguments.x_stride * sizeof(Bf16) / kChunkBytes);
    unsigned starts[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int row = min(work.first_token + own_token + turn * kTokensAtOnce, work.end_token - 1);
      starts[turn] = arguments.groups.source_of(row) * stride_chunks;
    }

    const int place = own_token * kTokenStepBytes + (chunk ^ own_token % 8) * kChunkBytes;
    const auto copy_step = [&](int column, int bytes) __attribute__((always_inline)) {
      const auto* from = reinterpret_cast<const uint4*>(arguments.x + column);
      const ptx::SharedAddress to = block_.address(block_.activations_offset(ring_.stage()) + place);
      ring_.wait_until_empty();
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (is_wide(Block::kTokens) && turn == kTurns / 2 && tokens <= Block::kTokens / 2) break;
        ptx::copy_async_if(turn * kTokensAtOnce < tokens_on, to + turn * kTokensAtOnce * kTokenStepBytes,
                           from + starts[turn], bytes);
      }
      ring_.full().arrive_after_copies();
      ring_.advance();
    };
    // A copy whose size is not a constant takes four times the instructions, and the consumers would wait for those.
    // So a ragged last step is copied apart.
    const int in_features = arguments.matrix.geometry.in_features;
    const int whole_steps = min(work.end_step, in_features / layout::kStepColumns);
    const auto column_in = [&](int step) { return step * layout::kStepColumns + chunk * kChunkColumns; };
#pragma unroll 1
    for (int step = work.first_column_tile() * layout::kTileSteps; step < whole_steps; ++step) {
      copy_step(column_in(step), kChunkBytes);
    }
    if (whole_steps < work.end_step) {
      const int column = column_in(whole_steps);
      const int bytes = min(max(in_features - column, 0), +kChunkColumns) * sizeof(Bf16);
      copy_step(bytes > 0 ? column : 0, bytes);
    }

    // This does what `lend_stages` does, but here the barrier expects an arrival from every thread.
#pragma unroll 1
    for (int lent = block_.stages_outputs(work) ? block_.consumers() : 0; lent > 0; --lent, ring_.advance()) {
      ring_.wait_until_empty();
      ring_.full().arrive();
    }
  }

  const Block& block_;
  Ring ring_;
};

}  // namespace welter::cuda
