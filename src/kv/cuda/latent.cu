// Attention from MLA's latent cache. Each block streams one range of pages through its ring, for 16 queries.
#include "base/cuda/launch.hpp"
#include "kv/cuda/kernels.hpp"
#include "kv/cuda/latent.cuh"
#include "kv/cuda/loader.cuh"

namespace welter::cuda {
namespace {

/// While one block waits at its barriers, the other computes.
constexpr int kSmBlocks = 2;

/// On an H200, a ring of three is 2% slower.
constexpr int kStages = 2;
constexpr int kBlockBytes = sizeof(LatentScratch) + kStages * kStepPages * kLatentPageBytes + kPageBarrierBytes;

/// The grid is ranges x heads x groups of rows.
template <bool HasTma>
__global__ void __launch_bounds__(kLatentWarps* simt::kLanes, kSmBlocks)
    attend_latent(const __grid_constant__ kv::Attention attention, const __grid_constant__ AttentionSchedule schedule,
                  const __grid_constant__ PartialResults results) {
#if __CUDA_ARCH__ < 900
  if (HasTma) return;  // The host launches such a kernel only where it was compiled for a GPU with TMA.
#endif
  extern __shared__ __align__(128) std::byte latent_memory[];
  auto& scratch = *reinterpret_cast<LatentScratch*>(latent_memory);
  const PageRing<kLatentPageBytes, kStepPages, kLatentWarps, HasTma> ring(latent_memory + sizeof(LatentScratch),
                                                                          kStages);
  const int warp = __shfl_sync(~0U, threadIdx.x / simt::kLanes, 0);
  const int range = blockIdx.x;
  const int head = blockIdx.y;
  const int first_row = blockIdx.z * kLatentRows;
  if (threadIdx.x < kLatentRows) {
    scratch.rows[threadIdx.x] = QueryRow::of(first_row + threadIdx.x, head, attention.group());
  }
  __syncthreads();
  kv::clear_plane(scratch.planes[warp], LatentScratch::kPlaneBytes);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (kv::Ranges::lacks_row(attention, range, first_row)) return;

  const bool is_read_once = schedule.row_groups == 1;
  kv::RangeCursor cursor = schedule.ranges.cursor(attention, range);
  PageLoader<kLatentPageBytes, kStepPages> loader(attention, cursor, attention.cache.heads, head);
  loader.start_next(ring, 0, is_read_once);
  bool is_full = false;

  unsigned step = 0;
  for (kv::Segment segment; (segment = cursor.next(attention)).sequence >= 0;) {
    const kv::SequenceView sequence = attention.sequence(segment.sequence);
    LatentAttention state(attention, sequence, segment, warp, scratch);
    // The first queries are loaded before the ring is full, or they would arrive only after all its pages.
    if (!is_full) loader.start_next(ring, 1, is_read_once);
    is_full = true;
    bool is_valid = sequence.is_valid;
    // Steps start at even pages, so that a query's result does not depend on where another's window starts.
    const int end_page = segment.first_page < segment.end_page ? segment.end_page : 0;
    for (int page = segment.first_page / kStepPages * kStepPages; page < end_page; page += kStepPages, ++step) {
      const int stage = step % kStages;
      ring.wait(stage, step / kStages);
      is_valid &= !loader.is_missing(stage);
      state.add_step(ring.at(stage), page * kv::kPageTokens);
      loader.start_next(ring, stage, is_read_once);
    }
    if (segment.is_whole) {
      state.write_outputs(segment.sequence, is_valid);
    } else {
      state.write_part(results, range, segment.sequence, is_valid);
    }
  }
}

}  // namespace

AttentionSchedule latent_schedule(const kv::Attention& attention, const GpuProperties& gpu) {
  AttentionSchedule schedule{};
  schedule.tiles = kLatentRows / kTileQueries;
  schedule.row_groups = ceil_div(attention.query_tokens * attention.group(), kLatentRows);
  schedule.block_warps = kLatentWarps;
  schedule.stages = kStages;
  schedule.spread(attention, gpu, std::min(blocks_that_fit(gpu, kBlockBytes), kSmBlocks), kBlockBytes, 1);
  return schedule;
}

void launch_latent(const kv::Attention& attention, const AttentionSchedule& schedule, float* workspace, bool pdl,
                   const Queue& queue) {
  launch(pdl ? &attend_latent<true> : &attend_latent<false>,
         {.grid = dim3(schedule.ranges.count, attention.cache.heads, schedule.row_groups),
          .threads = kLatentWarps * simt::kLanes,
          .shared_bytes = schedule.shared_bytes,
          .pdl = pdl},
         queue, attention, schedule, PartialResults(attention, workspace));
}

}  // namespace welter::cuda
