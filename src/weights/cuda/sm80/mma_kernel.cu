// The fused GEMM for GPUs without Hopper's TMA and wgmma. Every thread both copies and multiplies. The parts of a
// split-K go to the workspace, and a second kernel adds them up.
#include "base/cuda/launch.hpp"
#include "base/cuda/ptx/ampere.cuh"
#include "weights/cuda/gemm/epilogue.cuh"
#include "weights/cuda/gemm/grid.hpp"
#include "weights/cuda/sm80/gemm.hpp"

namespace welter::cuda::sm80 {
namespace {

using namespace layout;

constexpr int kStepChunks = kStepColumns / kChunkColumns;

/// Where a chunk of a token's activations lies in a stage. The swizzle spreads eight tokens over all banks.
template <int Tokens>
__device__ int chunk_offset(int step, int token, int chunk) {
  return (step * Tokens + token) * kTokenStepBytes + (chunk ^ token % kStepChunks) * kChunkBytes;
}

__device__ __forceinline__ void copy_chunks(std::byte* to, const std::byte* from, int bytes, int thread, int threads) {
#pragma unroll 1
  for (int offset = thread * kChunkBytes; offset < bytes; offset += threads * kChunkBytes) {
    ptx::copy_async(to + offset, from + offset);
  }
}

template <class PlaneType>
__device__ __forceinline__ void copy_plane(std::byte* to, const std::byte* from, int steps, int thread) {
#pragma unroll
  for (int first = 0; first < kTileSteps * PlaneType::kStepBytes; first += kTileThreads * kChunkBytes) {
    const int offset = first + thread * kChunkBytes;
    if (offset < steps * PlaneType::kStepBytes) ptx::copy_async(to + offset, from + offset);
  }
}

template <class Code, int Tokens>
class MmaBlock {
 public:
  __device__ MmaBlock(const GemmArguments& arguments, const Work& work, std::byte* memory)
      : arguments_(arguments), matrix_(arguments.matrix), work_(work), memory_(memory) {}

  __device__ __forceinline__ void multiply(Accumulator<Tokens>& accumulator) {
    const int stages = arguments_.shared.stages;
    const auto palettes = matrix_.thread_palettes<Code>(row_tile_, thread_);
    const DecodeTable table{memory_ + SharedOffsets::kTable, matrix_.table.offset_mask};
    fetch_tail_ranges(work_.first_column_tile());
    if constexpr (Code::kHasTable) {
      copy_chunks(memory_ + SharedOffsets::kTable, matrix_.table.entries, table.bytes(), threadIdx.x, blockDim.x);
    }
#pragma unroll 1
    for (int stage = 0; stage < stages - 1; ++stage) start_copies(work_.first_column_tile() + stage, stage);

    int stage = 0;
    int free_stage = stages - 1;
#pragma unroll 1
    for (int tile = work_.first_column_tile(); tile < work_.end_column_tile(); ++tile) {
      ptx::wait_for_copies<kMaxStages - 2>(stages - 2);
      __syncthreads();
      start_copies(tile + stages - 1, free_stage);
      TileDecoder<Code> decoder({weights_of(stage), weights_of(stage) + lone_stage().codes(0),
                                 weights_of(stage) + lone_stage().tail(0), weights_of(stage) + lone_stage().rows(0)},
                                thread_, palettes, table);
      multiply_step(WeightFragments(decoder.decode(0)), stage, 0, accumulator);
      if (matrix_.geometry.steps_in(tile) > 1) multiply_step(WeightFragments(decoder.decode(1)), stage, 1, accumulator);
      free_stage = stage;
      stage = stage + 1 == stages ? 0 : stage + 1;
    }
  }

 private:
  /// Each consumer copies its own tile, so its part of a stage is arranged like a stage for one consumer.
  __device__ WeightStage<Code> lone_stage() const { return {1, arguments_.shared.consumer_bytes}; }
  __device__ std::byte* weights_of(int stage) const {
    const SharedOffsets& shared = arguments_.shared;
    return memory_ + shared.weights + (stage * arguments_.partition.consumers + consumer_) * shared.consumer_bytes;
  }
  __device__ std::byte* activations(int stage) const {
    return memory_ + arguments_.shared.activations + stage * kTileSteps * Tokens * kTokenStepBytes;
  }
  /// Each lane fetches the range of one of the next 32 tails, so that the warp seldom waits for an offset.
  __device__ void fetch_tail_ranges(int tile) {
    if constexpr (Code::kHasTails) {
      tail_range_ = matrix_.tail_range<Code>(row_tile_, min(tile + thread_ % kLanes, work_.end_column_tile() - 1));
    }
  }

  /// Commits a group even past the last tile, so that the count of groups in flight stays the same.
  __device__ __forceinline__ void start_copies(int tile, int stage) {
    if (tile < work_.end_column_tile()) {
      copy_activations(tile, activations(stage));
      copy_weights(tile, weights_of(stage));
    }
    ptx::commit_copies();
  }

  __device__ __forceinline__ void copy_weights(int tile, std::byte* to) {
    using CodePlane = typename Code::CodePlane;
    const std::int64_t step = matrix_.geometry.step_index(row_tile_, tile);
    const int steps = matrix_.geometry.steps_in(tile);
    copy_plane<LowPlane>(to, matrix_.low + step * LowPlane::kStepBytes, steps, thread_);
    copy_plane<CodePlane>(to + lone_stage().codes(0), matrix_.codes + step * CodePlane::kStepBytes, steps, thread_);
    if constexpr (HasTileHeaders<Code>) {
      copy_chunks(to + lone_stage().rows(0), matrix_.tile_header<Code>(row_tile_, tile),
                  sizeof(typename Code::TileHeader), thread_, kTileThreads);
    }
    if constexpr (Code::kHasTails) {
      const int holder = (tile - work_.first_column_tile()) % kLanes;
      const Word start = __shfl_sync(~0U, tail_range_[0], holder);
      const Word end = __shfl_sync(~0U, tail_range_[1], holder);
      copy_chunks(to + lone_stage().tail(0), matrix_.tail_at(start), (end - start) * kTailUnitBytes, thread_,
                  kTileThreads);
      if (holder == kLanes - 1) fetch_tail_ranges(tile + 1);
    }
  }

  __device__ __forceinline__ void copy_activations(int tile, std::byte* to) const {
    constexpr int kTileChunks = kTileSteps * kStepChunks;
    const int chunk = threadIdx.x % kTileChunks;
    const int column = tile * kTileColumns + chunk * kChunkColumns;
    const int columns = matrix_.geometry.in_features - column;
    // The rows of absent tokens keep their old contents, which affect only outputs that are never stored.
    const int tokens = min(Tokens, work_.end_token - work_.first_token);
#pragma unroll 1
    for (int token = threadIdx.x / kTileChunks; token < tokens; token += blockDim.x / kTileChunks) {
      const Bf16* from =
          arguments_.x + arguments_.groups.source_of(work_.first_token + token) * arguments_.x_stride + column;
      std::byte* place = to + chunk_offset<Tokens>(chunk / kStepChunks, token, chunk % kStepChunks);
      if (columns >= kChunkColumns) [[likely]] {
        ptx::copy_async(place, from);
      } else {  // A whole chunk would reach past the end of x.
#pragma unroll 1
        for (int index = 0; index < kChunkColumns; ++index) {
          reinterpret_cast<Bf16*>(place)[index] = index < columns ? from[index] : Bf16{};
        }
      }
    }
  }

  __device__ __forceinline__ void multiply_step(const WeightFragments& weights, int stage, int step,
                                                Accumulator<Tokens>& accumulator) const {
    const int lane = thread_ % kLanes;
#pragma unroll
    for (int slice = 0; slice < kStepSlices; slice += 2) {
#pragma unroll
      for (int fragment = 0; fragment < Accumulator<Tokens>::kFragments; ++fragment) {
        std::uint32_t tokens[4];
        ptx::load_matrices(tokens, activations(stage) + fragment * 8 * kTokenStepBytes +
                                       chunk_offset<Tokens>(step, lane % 8, 2 * slice + lane / 8));
        ptx::mma(accumulator.values + 4 * fragment, weights.slices[slice], tokens);
        ptx::mma(accumulator.values + 4 * fragment, weights.slices[slice + 1], tokens + 2);
      }
    }
  }

  const GemmArguments& arguments_;
  const Sections& matrix_;
  const Work& work_;
  std::byte* memory_;
  const int consumer_ = threadIdx.x / kTileThreads;
  const int thread_ = threadIdx.x % kTileThreads;
  const int row_tile_ = work_.row_tile(consumer_, matrix_.geometry);
  Words<2> tail_range_{};
};

/// The grid's x is the part of a split-K, and y and z together count work items.
__device__ unsigned item_index() { return blockIdx.z * gridDim.y + blockIdx.y; }

/// Returns where this thread's first fragment lies in the partial sum of one part of its work item.
template <int Tokens>
__device__ float4* partial_of(const GemmArguments& arguments, int part) {
  const std::int64_t block = std::int64_t{item_index()} * arguments.partition.split + part;
  const std::int64_t warp = (block * blockDim.x + threadIdx.x) / kLanes;
  return reinterpret_cast<float4*>(arguments.partials) + warp * Accumulator<Tokens>::kFragments * kLanes +
         threadIdx.x % kLanes;
}

template <class Code, int Tokens>
__global__ void __launch_bounds__(kMaxConsumers* kTileThreads)
    fused_mma(const __grid_constant__ GemmArguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  if (item_index() >= arguments.partition.items()) return;
  const Work work = find_work<Tokens>(arguments, item_index(), blockIdx.x);
  if (work.first_token >= work.end_token) return;
  Accumulator<Tokens> accumulator;
  MmaBlock<Code, Tokens>(arguments, work, memory).multiply(accumulator);
  if (arguments.partition.split == 1) return ThreadOutputs(arguments.output, work).store(accumulator);
  accumulator.store(partial_of<Tokens>(arguments, blockIdx.x));
}

template <int Tokens>
__global__ void __launch_bounds__(kMaxConsumers* kTileThreads)
    reduce_split_k(const __grid_constant__ GemmArguments arguments) {
  if (item_index() >= arguments.partition.items()) return;
  Accumulator<Tokens> accumulator;
  accumulator.add(partial_of<Tokens>(arguments, 0), arguments.partition.split,
                  Accumulator<Tokens>::kFragments * blockDim.x);
  ThreadOutputs(arguments.output, find_work<Tokens>(arguments, item_index(), 0)).store(accumulator);
}

using MmaKernel = KernelPointer<GemmArguments>;

MmaKernel mma_kernel(Layout layout, int tile_tokens) {
  return with_code(layout, [&](auto code) {
    return with_tile_tokens<kWidestTile, has_width>(
        tile_tokens, [](auto tokens) { return &fused_mma<decltype(code), decltype(tokens)::value>; });
  });
}

MmaKernel mma_reduction_kernel(int tile_tokens) {
  return with_tile_tokens<kWidestTile, has_width>(tile_tokens,
                                                  [](auto tokens) { return &reduce_split_k<decltype(tokens)::value>; });
}

}  // namespace

void launch_gemm(const GemmArguments& arguments, const Schedule& schedule, const Queue& queue) {
  const Partition& partition = arguments.partition;
  const int threads = block_threads(partition.consumers);
  launch(mma_kernel(arguments.matrix.layout, schedule.tile_tokens),
         {grid_of(partition.blocks_per_item(), partition), threads, arguments.shared.total_bytes}, queue, arguments);
  if (partition.split > 1) {
    launch(mma_reduction_kernel(schedule.tile_tokens), {grid_of(1, partition), threads}, queue, arguments);
  }
}

}  // namespace welter::cuda::sm80
