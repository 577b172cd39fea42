// The fused GEMM for GPUs without Hopper's TMA and wgmma. Every warp both copies and multiplies.
#include "base/cuda/launch.hpp"
#include "weights/cuda/gemm/epilogue.cuh"
#include "weights/cuda/gemm/grid.hpp"
#include "weights/cuda/gemm/partials.cuh"
#include "weights/cuda/gemm/work_list.cuh"
#include "weights/cuda/sm80/main_loop.cuh"

namespace welter::cuda::sm80 {
namespace {

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / kLanes); }

/// The block as the workspace sees it.
struct Block : WorkList {
  int warp_strips;
  int warp = warp_index();

  __device__ int multiplying_warps() const { return arguments.partition.consumers * kStrips / warp_strips; }
  /// A warp that the block has only for its copies multiplies like the others, and its sums are dropped.
  __device__ bool has_rows() const { return warp < multiplying_warps(); }
};

/// Hands a warp's sums to the block that finishes its rows, or finishes them. Each trip to memory serves all strips.
template <MmaTile Tile, int Width>
__device__ __forceinline__ void finish(const Block& block, const Work& work, Accumulator<Width>& sums) {
  const WorkspacePartials<Block, Width> partials(block);
  if (!block.finishes(work)) return partials.hand_over(sums);
  if (work.first_step > 0 && !block.arguments.partition.chained) {
    partials.template add_earlier_parts<Tile.batch_fragments()>(work, sums);
  }
  // The strips take turns in one loop, since this is most of the kernel's code.
  constexpr int kStripValues = Tile.tokens / 2;
  Accumulator<Tile.tokens> own;
#pragma unroll
  for (int index = 0; index < kStripValues; ++index) own.values[index] = sums.values[index];
#pragma unroll 1
  for (int strip = 0; strip < Tile.warp_strips(); ++strip) {
    const int thread = (block.warp * Tile.warp_strips() + strip) * kLanes + threadIdx.x % kLanes;
    ThreadOutputs(block.arguments.output, work, thread).store(own);
#pragma unroll
    for (int index = 0; index < kStripValues; ++index)
      own.values[index] = sums.values[Width / 2 - kStripValues + index];
  }
}

/// Does the block's next piece of work. Returns false if there is none.
template <class Code, int Tokens>
__device__ __forceinline__ bool run(const GemmArguments& arguments, WorkList::Cursor& cursor) {
  constexpr MmaTile kTile{Code::kLayout, Tokens};
  struct State {
    WorkList::Cursor cursor;
    Work work;
  };
  const WorkList list{arguments};
  if (!list.has_work(cursor)) return false;
  const Work work = list.take_work<Tokens, true>(cursor);
  if (work.first_token >= work.end_token) return false;  // The host knows only an upper bound on the experts' items.

  // The main loop needs every register, so this waits in shared memory.
  static_assert(sizeof(State) <= kTableOffset);
  auto& stowed = *reinterpret_cast<State*>(block_memory);
  if (threadIdx.x == 0) stowed = {cursor, work};

  MainLoop<Code, Tokens> loop(arguments, work, warp_index());
  loop.fill_rings();
  typename MainLoop<Code, Tokens>::Sums sums;
  if (work.first_step > 0 && arguments.partition.chained) {
    const Block block{list, kTile.warp_strips()};
    if (block.has_rows()) WorkspacePartials<Block, kTile.warp_strips() * Tokens>(block).take_over(sums);
  }
  loop.multiply(sums, stowed.work);

  const State state = stowed;
  cursor = state.cursor;
  if (const Block block{list, kTile.warp_strips()}; block.has_rows()) finish<kTile>(block, state.work, sums);
  return true;
}

template <class Code, int Tokens>
__global__ void __maxnreg__((MmaTile{Code::kLayout, Tokens}.registers()))
    fused_mma(const __grid_constant__ GemmArguments arguments) {
  if constexpr (Code::kHasTable) {
    const DecodeTable& table = arguments.matrix.table;
#pragma unroll 1
    for (int done = 0; done < table.bytes(); done += blockDim.x * kChunkBytes) {
      const int offset = done + threadIdx.x * kChunkBytes;
      Place::at(kTableOffset + offset).fill_if(offset < table.bytes(), table.entries + offset);
    }
  }
  WorkList::Cursor cursor = WorkList{arguments}.first_cursor();
#pragma unroll 1
  for (bool had_work = true; had_work;) {
    had_work = run<Code, Tokens>(arguments, cursor);
    ptx::wait_for_all_copies();
    __syncthreads();
  }
}

KernelPointer<GemmArguments> mma_kernel(Layout layout, int tile_tokens) {
  return with_code(layout, [&]<class Code>(Code /*code*/) {
    return with_tile_tokens<kWidestMmaTile, has_mma_tile<Code>>(
        tile_tokens, [](auto tokens) { return &fused_mma<Code, decltype(tokens)::value>; });
  });
}

}  // namespace

void launch_gemm(const GemmArguments& arguments, const Schedule& schedule, const Queue& queue) {
  // The kernel finds the tokens in x with 32-bit indices of chunks.
  const std::int64_t x_tokens = arguments.groups.sources != nullptr ? arguments.groups.source_tokens : arguments.tokens;
  if (x_tokens * (arguments.x_stride / kChunkColumns) > std::int64_t{1} << 32) {
    throw Error("the mma kernel takes at most 64 GiB of x: give it fewer tokens at once");
  }
  const Partition& partition = arguments.partition;
  const MmaTile tile{arguments.matrix.layout, schedule.tile_tokens};
  const int threads = tile.running_consumers(partition.consumers) * tile.consumer_threads();
  launch(mma_kernel(arguments.matrix.layout, schedule.tile_tokens),
         {grid_of(partition), threads, arguments.shared.total_bytes}, queue, arguments);
}

}  // namespace welter::cuda::sm80
