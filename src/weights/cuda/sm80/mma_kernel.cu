// The fused GEMM for GPUs without Hopper's TMA and wgmma. Every warp both copies and multiplies.
#include "base/cuda/launch.hpp"
#include "weights/cuda/gemm/epilogue.cuh"
#include "weights/cuda/gemm/grid.hpp"
#include "weights/cuda/gemm/partials.cuh"
#include "weights/cuda/gemm/work_list.cuh"
#include "weights/cuda/sm80/main_loop.cuh"

namespace welter::cuda::sm80 {
namespace {

/// The reduction proves to the compiler that all lanes have the same value, which may then take a uniform register.
__device__ __forceinline__ int warp_index() { return __reduce_max_sync(~0U, threadIdx.x / kLanes); }

/// The block as the workspace sees it: each strip counts as a warp, and leaves a partial sum of its own.
struct BlockOfStrips : WorkList {
  static constexpr bool kSplitsInWorkspace = true;

  int warp;

  __device__ int multiplying_warps() const { return arguments.partition.consumers * kStrips; }
  __device__ int cluster_partials() const { return arguments.partition.split; }
};

/// Hands a strip's sums to the block that finishes its rows, or finishes them.
template <int Tokens>
__device__ __forceinline__ void finish_strip(const BlockOfStrips& block, const Work& work, Accumulator<Tokens>& sums) {
  const WorkspacePartials<BlockOfStrips, Tokens> partials(block);
  if (!block.finishes(work)) return partials.hand_over(sums);
  if (work.first_step > 0 && !block.arguments.partition.chained) partials.add_earlier_parts(work, sums);
  ThreadOutputs(block.arguments.output, work, block.warp * kLanes + threadIdx.x % kLanes).store(sums);
}

/// Does the block's next piece of work. Returns false if there is none.
template <class Code, int Tokens>
__device__ __forceinline__ bool run(const GemmArguments& arguments, WorkList::Cursor& cursor) {
  constexpr int kWarpStrips = MmaTile{Tokens}.warp_strips();
  struct State {
    WorkList::Cursor cursor;
    Work work;
  };
  const WorkList list{arguments};
  if (!list.has_work(cursor)) return false;
  const Work work = list.take_work<Tokens, true>(cursor);
  if (work.first_token >= work.end_token) return false;  // The host knows only an upper bound on the experts' items.

  // The main loop needs every register, so this waits in shared memory.
  static_assert(sizeof(State) <= kStowedBytes);
  if (threadIdx.x == 0) store(block_memory + arguments.shared.total_bytes - kStowedBytes, 0, State{cursor, work});

  MainLoop<Code, Tokens> loop(arguments, work, warp_index());
  loop.fill_rings();
  typename MainLoop<Code, Tokens>::Sums sums;
  if (work.first_step > 0 && arguments.partition.chained) {
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      const BlockOfStrips block{list, warp_index() * kWarpStrips + strip};
      WorkspacePartials<BlockOfStrips, Tokens>(block).take_over(sums[strip]);
    }
  }
  loop.multiply(sums);

  const auto state = load<State>(block_memory + arguments.shared.total_bytes - kStowedBytes);
  cursor = state.cursor;
  // The strips take turns in one loop, since this is most of the kernel's code.
#pragma unroll 1
  for (int strip = 0; strip < kWarpStrips; ++strip) {
    finish_strip({list, warp_index() * kWarpStrips + strip}, state.work, sums.front());
    sums.front() = sums.back();
  }
  return true;
}

template <class Code, int Tokens>
__global__ void __maxnreg__(MmaTile{Tokens}.registers(Code::kHasTable))
    fused_mma(const __grid_constant__ GemmArguments arguments) {
  if constexpr (Code::kHasTable) {
    const DecodeTable& table = arguments.matrix.table;
#pragma unroll 1
    for (int done = 0; done < table.bytes(); done += blockDim.x * kChunkBytes) {
      const int offset = done + threadIdx.x * kChunkBytes;
      Place{SharedOffsets::kTable + offset}.fill_if(offset < table.bytes(), table.entries + offset);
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
  // The kernel finds the tokens in x, and the weights in a plane, with 32-bit indices of chunks.
  if (arguments.matrix.geometry.all_steps() * (LowPlane::kStepBytes / kChunkBytes) > UINT32_MAX) {
    throw Error("the mma kernel takes fewer than 2^36 weights in a matrix");
  }
  if ((arguments.groups.sources != nullptr ? arguments.groups.source_tokens : arguments.tokens) *
          (arguments.x_stride / kChunkColumns) >
      std::int64_t{1} << 32) {
    throw Error("the mma kernel takes at most 64 GiB of x: give it fewer tokens at once");
  }
  const Partition& partition = arguments.partition;
  const int threads = partition.consumers * MmaTile{schedule.tile_tokens}.consumer_threads();
  launch(mma_kernel(arguments.matrix.layout, schedule.tile_tokens),
         {grid_of(partition.blocks_per_item(), partition), threads, arguments.shared.total_bytes}, queue, arguments);
}

}  // namespace welter::cuda::sm80
