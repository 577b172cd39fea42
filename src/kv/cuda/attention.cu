// Attention from the KV cache. Each warp streams its own pages through its own ring, and warps meet only at the end.
#include <bit>

#include "base/cuda/launch.hpp"
#include "kv/cuda/kernels.hpp"
#include "kv/cuda/ring.cuh"
#include "kv/cuda/warp.cuh"

namespace welter::cuda {
namespace {

using kv::AttentionJob;
using kv::kPageTokens;
using kv::PageShape;
using kv::PartialAttention;
using kv::SequenceParts;
using simt::kLanes;

constexpr int kMostWarps = 8;

/// A warp's shared memory: two planes of corrections and its ring, and at the end its results.
WELTER_HOST_DEVICE int warp_bytes(PageShape shape, int stages) {
  return 2 * shape.correction_bytes() + stages * shape.head_bytes() + kPageBarrierBytes;
}

WELTER_HOST_DEVICE int blocks_per_head(const AttentionJob& job, int tiles) {
  return ceil_div(job.query_tokens * job.group(), tiles * kTileQueries);
}

/// Where a query's results over the first part of its sequence lie in the workspace. Those of the other parts follow.
__device__ float* results_of(const AttentionJob& job, float* workspace, const SequenceParts& cut, int query, int head) {
  const std::int64_t row = std::int64_t{cut.first_slot} * job.query_tokens * job.query_heads +
                           (std::int64_t{query} * job.query_heads + head) * cut.parts;
  return workspace + row * (job.cache.shape.head_size + 2);
}

__device__ __forceinline__ PartialAttention merged(const float* parts, int count, int stride, int head_size,
                                                   int channel) {
  PartialAttention whole;
#pragma unroll 4
  for (int part = 0; part < count; ++part, parts += stride) {
    whole.merge({parts[head_size], parts[head_size + 1], parts[channel]});
  }
  return whole;
}

__device__ Bf16 rounded(float value) { return static_cast<Bf16>(ptx::round_pair(value, 0)); }

/// Brings one head of every `step`th page of a sequence to shared memory, in order.
class PageLoader {
 public:
  __device__ PageLoader(const kv::PagedCache& cache, const std::int32_t* pages, int head, int first, int end, int step)
      : cache_(cache), pages_(pages), head_(head), next_(first), end_(end), step_(step) {
    look_up();
  }

  template <class Ring>
  __device__ __forceinline__ void start_next(const Ring& ring, int stage) {
    if (next_ >= end_) return ring.skip();
    is_valid_ &= cache_.has(page_);
    ring.fill(stage, cache_.head(cache_.has(page_) ? page_ : 0, head_));
    next_ += step_;
    look_up();
  }

  [[nodiscard]] __device__ bool is_valid() const { return is_valid_; }

 private:
  /// A turn early, so that no copy waits for the table.
  __device__ void look_up() {
    if (next_ < end_) page_ = pages_[next_];
  }

  const kv::PagedCache& cache_;
  const std::int32_t* pages_;
  int head_;
  int next_;
  int end_;
  int step_;
  int page_ = 0;
  bool is_valid_ = true;
};

/// The grid is blocks of a head x heads x slots, so that neighbours read the same or neighbouring bytes.
template <int HeadSize, int Tiles>
__global__ void __launch_bounds__(kMostWarps* kLanes, HeadSize* Tiles <= 128 ? 2 : 1)
    attend_parts(const __grid_constant__ AttentionJob job, const AttentionSchedule schedule, int first_slot,
                 float* workspace) {
  using Warp = WarpAttention<HeadSize, Tiles>;
  constexpr PageShape kShape{HeadSize};
  constexpr int kRows = Tiles * kTileQueries;
  static_assert(kRows * Warp::kResultFloats * sizeof(float) <= 2 * kShape.head_bytes());
  extern __shared__ simt::Words<4> attention_memory[];

  const int head_blocks = blocks_per_head(job, Tiles);
  const int head = blockIdx.x / head_blocks % job.cache.heads;
  const int slot = first_slot + blockIdx.x / head_blocks / job.cache.heads;
  if (first_slot == 0) ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  // A launch of later slots runs beside the first, and has one more block, which keeps it from ending before that.
  if (first_slot > 0 && blockIdx.x == gridDim.x - 1) return ptx::wait_for_previous_kernel();
  const SequenceParts part = schedule.cutter.at_slot(job.lengths, slot);
  if (part.sequence < 0) return;
  const QueryRows rows{job.sequence(part.sequence), static_cast<int>(blockIdx.x % head_blocks) * kRows,
                       head * job.group(), job.group()};
  if (!rows.has(0)) return;

  const int first_page = job.first_seen(rows.sequence.position(0)) / kPageTokens;
  const int end_page = ceil_div(rows.sequence.length, kPageTokens);
  const int part_pages = ceil_div(end_page - first_page, part.parts);
  const int part_begin = first_page + (slot - part.first_slot) * part_pages;
  const int part_end = min(end_page, part_begin + part_pages);

  const int warp = threadIdx.x / kLanes;
  const int stride_bytes = warp_bytes(kShape, schedule.stages);
  std::byte* planes = reinterpret_cast<std::byte*>(attention_memory) + warp * stride_bytes;
  PageLoader loader(job.cache, job.pages_of(part.sequence), head, part_begin + warp, part_end, schedule.warps);
  Warp attention(job, rows);
  const PageRing<kShape.head_bytes()> ring(planes + 2 * kShape.correction_bytes(), schedule.stages);
  WELTER_KEEP_LOOP
  for (int stage = 0; stage < schedule.stages; ++stage) loader.start_next(ring, stage);
  kv::clear_plane(planes, 2 * kShape.correction_bytes());

  int stage = 0;
  int lap = 0;
  for (int page = part_begin + warp; page < part_end; page += schedule.warps) {
    ring.wait(stage, lap);
    attention.add_page(ring.at(stage), planes, page * kPageTokens);
    loader.start_next(ring, stage);
    stage = stage + 1 == schedule.stages ? 0 : stage + 1;
    lap += stage == 0;
  }
  __syncwarp();
  attention.write_results(reinterpret_cast<float*>(planes), rows.sequence.is_valid && loader.is_valid());
  __syncthreads();

  for (int index = threadIdx.x; index < kRows * HeadSize && rows.has(index / HeadSize); index += blockDim.x) {
    const int row = index / HeadSize;
    const int channel = index % HeadSize;
    const PartialAttention mine = merged(reinterpret_cast<const float*>(attention_memory) + row * Warp::kResultFloats,
                                         schedule.warps, stride_bytes / 4, HeadSize, channel);
    if (part.parts == 1) {
      job.output(rows.sequence.first_query + rows.query(row), rows.head(row))[channel] =
          rounded(job.result(mine, rows.head(row)));
      continue;
    }
    float* to = results_of(job, workspace, part, rows.query(row), rows.head(row)) +
                (slot - part.first_slot) * Warp::kResultFloats;
    to[channel] = mine.sum;
    if (channel == 0) {
      to[HeadSize] = mine.peak;
      to[HeadSize + 1] = mine.weight;
    }
  }
}

constexpr int kMostMergeThreads = 256;

/// Few enough to wait beside the parts' blocks, and to cost little when nothing is cut.
constexpr int kMostMergedAtOnce = 16;

/// A block has `channels` channels of one query, for some of the cut sequences. Each channel's threads share the parts
/// out, so that few loads wait for one another.
__global__ void __launch_bounds__(kMostMergeThreads)
    merge_parts(const __grid_constant__ AttentionJob job, const kv::Cutter cutter, int channels, float* workspace) {
  __shared__ float shares[3][kMostMergeThreads];
  const int head = blockIdx.x % job.query_heads;
  const int query = blockIdx.x / job.query_heads;
  const int ways = blockDim.x / channels;
  const int way = threadIdx.x / channels;
  const int channel = blockIdx.y * channels + threadIdx.x % channels;
  const int head_size = job.cache.shape.head_size;
  ptx::allow_next_kernel();  // So the next product loads its weights while the parts end.
  for (int rank = blockIdx.z; rank < job.sequences; rank += gridDim.z) {
    // The parts let this kernel start only after their own wait, so the lengths are there already.
    const SequenceParts cut = cutter.cut_sequence(job.lengths, rank);
    if (cut.sequence < 0) break;
    const kv::SequenceView sequence = job.sequence(cut.sequence);
    ptx::wait_for_previous_kernel();
    PartialAttention whole = merged(results_of(job, workspace, cut, query, head) + way * (head_size + 2),
                                    ceil_div(cut.parts - way, ways), ways * (head_size + 2), head_size, channel);
    __syncthreads();
    shares[0][threadIdx.x] = whole.peak;
    shares[1][threadIdx.x] = whole.weight;
    shares[2][threadIdx.x] = whole.sum;
    __syncthreads();
    if (way > 0 || query >= sequence.queries) continue;
    for (int other = threadIdx.x + channels; other < blockDim.x; other += channels) {
      whole.merge({shares[0][other], shares[1][other], shares[2][other]});
    }
    job.output(sequence.first_query + query, head)[channel] = rounded(job.result(whole, head));
  }
  // The next kernel waits only for this one, which therefore must not end before the parts.
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) ptx::wait_for_previous_kernel();
}

KernelPointer<AttentionJob, AttentionSchedule, int, float*> parts_kernel(int head_size, int tiles) {
  if (head_size == 64) return tiles == 1 ? &attend_parts<64, 1> : &attend_parts<64, 2>;
  if (head_size == 128) return tiles == 1 ? &attend_parts<128, 1> : &attend_parts<128, 2>;
  return &attend_parts<256, 1>;
}

}  // namespace

AttentionSchedule attention_schedule(const AttentionJob& job, const GpuProperties& gpu) {
  // Two tiles of the widest heads would not fit in registers.
  const int tiles = job.query_tokens * job.group() > kTileQueries && job.cache.shape.head_size < 256 ? 2 : 1;
  const int stages = 2;
  int warps = 4;
  while (warps * warp_bytes(job.cache.shape, stages) > gpu.shared_bytes_per_block) warps /= 2;
  const int wave_parts = std::max(1, 2 * gpu.multiprocessors / (job.cache.heads * blocks_per_head(job, tiles)));
  return {tiles, warps, stages, {job, wave_parts, warps}};
}

std::size_t attention_workspace_bytes(const AttentionJob& job, const AttentionSchedule& schedule) {
  return sizeof(float) * schedule.cutter.cut_slots() * job.query_tokens * job.query_heads *
         (job.cache.shape.head_size + 2);
}

void attend(const AttentionJob& job, const AttentionSchedule& schedule, float* workspace, const Queue& queue) {
  const PageShape shape = job.cache.shape;
  const bool pdl = takes_pdl(&merge_parts, queue.device);
  const int slot_blocks = job.cache.heads * blocks_per_head(job, schedule.tiles);
  // Under PDL, blocks crowd the SMs that are free first. That is harmless only if they come in several waves.
  const bool has_waves = job.sequences * slot_blocks >= 8 * gpu_properties(queue.device).multiprocessors;
  const auto launch_parts = [&](int first_slot, int blocks, bool is_early) {
    const int shared_bytes = schedule.warps * warp_bytes(shape, schedule.stages);
    launch(parts_kernel(shape.head_size, schedule.tiles),
           {.grid = dim3(blocks), .threads = schedule.warps * kLanes, .shared_bytes = shared_bytes, .pdl = is_early},
           queue, job, schedule, first_slot, workspace);
  };
  // Blocks are spread evenly only in a grid that fits the GPU, so a wave that may be all the work is launched alone.
  const int slots = schedule.cutter.slots();
  const int first_slots = pdl ? schedule.cutter.first_wave_slots() : slots;
  launch_parts(0, first_slots * slot_blocks, pdl && has_waves);
  if (first_slots < slots) launch_parts(first_slots, (slots - first_slots) * slot_blocks + 1, true);
  if (schedule.cutter.cut_slots() == 0) return;
  const int ways =
      std::min<int>(kMostMergeThreads / kLanes, std::bit_ceil<unsigned>(ceil_div(schedule.cutter.usual_parts(), 4)));
  const int channels = std::min(shape.head_size, kMostMergeThreads / ways);
  const dim3 queries(job.query_tokens * job.query_heads, shape.head_size / channels,
                     std::min(job.sequences, kMostMergedAtOnce));
  launch(&merge_parts, {.grid = queries, .threads = ways * channels, .pdl = pdl}, queue, job, schedule.cutter, channels,
         workspace);
}

}  // namespace welter::cuda
