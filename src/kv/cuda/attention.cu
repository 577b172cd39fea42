// Attention from the KV cache. Each warp streams one range of pages through a ring of its own, whatever sequences they
// belong to, so all warps have the same work. Only the warps that divide a wide head's channels wait for one another.
#include <bit>

#include "base/cuda/launch.hpp"
#include "kv/cuda/kernels.hpp"
#include "kv/cuda/loader.cuh"
#include "kv/cuda/merge.cuh"
#include "kv/cuda/warp.cuh"

namespace welter::cuda {
namespace {

using kv::Attention;
using kv::HeadShape;
using kv::kPageTokens;
using simt::kLanes;

/// Two blocks of four warps keep an SM's loads in flight, and leave each warp all the registers that it can use.
constexpr int kMostBlockWarps = 4;
constexpr int kSmWarps = 8;

/// A ring follows the planes of corrections of the warp that reads it.
template <class Part>
WELTER_HOST_DEVICE constexpr int ring_bytes(int stages) {
  return round_up(Part::kPlaneBytes + stages * Part::head().slice_bytes() + kPageBarrierBytes, 128);
}

/// Appends a token to the copy of its page in a ring's stage, and writes what changed through to the cache.
template <class Ring>
__device__ __forceinline__ void append_token(kv::AppendOperation append, HeadShape shape, int item, int slice,
                                             const Ring& ring, int stage, int lap) {
  append.cache.shape = shape;  // It is the same, but known to the compiler.
  const kv::PagedCache& cache = append.cache;
  const std::int64_t slot = append.slots[item];
  simt::PerLane<kv::Octet> octets = append.vector(item, cache.sheet_index(slice, 0));
  const simt::PerLane<kv::Octet> second = append.vector(item, cache.sheet_index(slice, 1));
  ring.wait(stage, lap);
  if (slot < 0) return;
  const std::int64_t page = slot / kPageTokens;
  const int token = static_cast<int>(slot % kPageTokens);
  if (!cache.has(page)) return append.report(item);
  WELTER_KEEP_LOOP
  for (int kind = 0; kind < 2; ++kind, octets = second) {
    kv::SheetWriter writer(shape.sheet(ring.at(stage), kind), cache.pool,
                           cache.owner(page, cache.sheet_index(slice, kind)), token);
    if (!writer.write(token, octets)) append.report(item);
    writer.finish();
  }
  ring.finish_writes();  // This fence would wait for any store to the cache that came before it.
  __syncwarp();
  const int lane = threadIdx.x % kLanes;
#pragma unroll
  for (int kind = 0; kind < 2; ++kind) {
    const kv::Sheet from = shape.sheet(ring.at(stage), kind);
    const kv::Sheet to = cache.sheet(page, cache.sheet_index(slice, kind));
    if (lane < from.shape.token_octets()) {
      const int at = from.shape.octet_index(token, lane / 8, lane % 8);
      simt::store(to.low, at, simt::load<simt::Words<2>>(from.low, at));
      simt::store(to.codes, at, simt::load<simt::Word>(from.codes, at));
    }
    if (4 * lane < from.shape.trailer_bytes) simt::store(to.bases, lane, simt::load<simt::Word>(from.bases, lane));
  }
}

/// The grid is ranges x heads x groups of rows. A block's warps have consecutive ranges, or the parts of one head.
template <class Part, int Tiles, bool HasTma>
__global__ void __launch_bounds__(kMostBlockWarps* kLanes, kSmWarps / kMostBlockWarps)
    attend_ranges(const __grid_constant__ Attention attention, const __grid_constant__ kv::AppendOperation append,
                  const __grid_constant__ AttentionSchedule schedule, const __grid_constant__ PartialResults results) {
#if __CUDA_ARCH__ < 900
  if (HasTma) return;  // The host launches such a kernel only where it was compiled for a GPU with TMA.
#endif
  using Warp = WarpAttention<Part, Tiles>;
  constexpr HeadShape kShape = Part::head();
  constexpr int kSlices = kShape.slices();
  extern __shared__ __align__(128) std::byte attention_memory[];

  // The shuffle tells the compiler that all lanes agree, so what follows from it can stay in uniform registers.
  const int warp = __shfl_sync(~0U, threadIdx.x / kLanes, 0);
  const int head_warp = warp % Part::kHeadWarps;
  const int range = Part::kHeadWarps > 1 ? blockIdx.x : blockIdx.x * schedule.block_warps + warp;
  const int head = blockIdx.y;
  const int slice = head * kSlices + warp % kSlices;
  const int first_row = blockIdx.z * Tiles * kTileQueries;
  const WarpRows<Tiles> rows(first_row, head, attention.group());

  typename Warp::Exchange exchange(attention_memory);
  std::byte* planes = attention_memory + Warp::Exchange::kBytes + warp * ring_bytes<Part>(schedule.stages);
  const PageRing<kShape.slice_bytes(), 1, 1, HasTma> ring(planes + Part::kPlaneBytes, schedule.stages);
  kv::clear_plane(planes, Part::kPlaneBytes);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (range >= schedule.ranges.count) return;
  if (kv::Ranges::lacks_row(attention, range, first_row)) return;

  // Pages that are marked as the first to leave L2 stream a sixth faster.
  const bool is_read_once = schedule.row_groups == 1;
  kv::RangeCursor cursor = schedule.ranges.cursor(attention, range);
  PageLoader<kShape.slice_bytes(), 1> loader(attention, cursor, attention.cache.heads * kSlices, slice);
  WELTER_KEEP_LOOP
  for (int stage = 0; stage < schedule.stages; ++stage) loader.start_next(ring, stage, is_read_once);

  int stage = 0;
  int lap = 0;
  for (kv::Segment segment; (segment = cursor.next(attention)).sequence >= 0;) {
    const kv::SequenceView sequence = attention.sequence(segment.sequence);
    Warp state(attention, sequence, rows, head_warp);
    bool is_valid = sequence.is_valid;
    const int appended_page = sequence.first_query < append.items ? sequence.end_page - 1 : -1;
    for (int page = segment.first_page; page < segment.end_page; ++page) {
      if (page == appended_page) append_token(append, kShape, sequence.first_query, slice, ring, stage, lap);
      ring.wait(stage, lap);
      state.add_page(ring.at(stage), planes, page * kPageTokens, exchange);
      is_valid &= !loader.is_missing(stage);
      loader.start_next(ring, stage, is_read_once);
      stage = stage + 1 == schedule.stages ? 0 : stage + 1;
      lap += stage == 0;
    }

    const int first_channel = head_warp * Part::kValueChannels;
    state.for_each_result([&](QueryRow row, kv::Softmax softmax, const auto& sums) {
      if (!is_valid) softmax.weight = NAN;
      if (segment.is_whole) {
        Bf16* out = attention.output(sequence.first_query + row.query, row.head) + first_channel;
        const float scale = attention.output_scale(softmax.peak, softmax.weight, row.head);
        sums(scale, [&](int channel, const float(&values)[8]) { store_octet(out + channel, values); });
        return;
      }
      float* out = results.row(range, segment.sequence, row.query * attention.query_heads + row.head);
      sums(1, [&](int channel, const float(&values)[8]) {
        auto* quads = reinterpret_cast<float4*>(out + first_channel + channel);
        quads[0] = {values[0], values[1], values[2], values[3]};
        quads[1] = {values[4], values[5], values[6], values[7]};
        if (first_channel + channel == 0)
          *reinterpret_cast<float2*>(out + kShape.value_channels) = {softmax.peak, softmax.weight};
      });
    });
  }
}

/// Calls `action` with the type of this shape's `PagePart`. It looks through `kKvHeadSizes` from `Index` on, up
/// to the latent head, which is the last.
template <std::size_t Index = 0, class Action>
auto with_part(HeadShape shape, const Action& action) {
  constexpr KvHeadSize kSize = kKvHeadSizes[Index];
  static_assert(kKvHeadSizes.back().keys == kKvLatentSize);
  if constexpr (Index + 2 < kKvHeadSizes.size()) {
    if (shape.key_channels != kSize.keys || shape.value_channels != kSize.values) {
      return with_part<Index + 1>(shape, action);
    }
  }
  return action(std::type_identity<PagePart<kSize.keys, kSize.values>>{});
}

/// With the widest sheets, the sums of a second tile of queries would not fit in registers.
template <class Part>
constexpr int kMostTiles = Part::kValueChannels < kv::kMostSheetChannels ? 2 : 1;

template <class Part>
AttentionSchedule schedule_for(std::type_identity<Part>, const Attention& attention, const GpuProperties& gpu) {
  const int rows = attention.query_tokens * attention.group();
  AttentionSchedule schedule{};
  schedule.tiles = rows > kTileQueries ? kMostTiles<Part> : 1;
  schedule.row_groups = ceil_div(rows, schedule.tiles * kTileQueries);
  schedule.block_warps = Part::kHeadWarps > 1 ? Part::kHeadWarps : kMostBlockWarps;
  schedule.stages = schedule.tiles == 1 ? 3 : 2;

  const int exchange_bytes = schedule.tiles * ScoreExchange<Part::kHeadWarps, 1>::kBytes;
  const auto block_bytes = [&] { return exchange_bytes + schedule.block_warps * ring_bytes<Part>(schedule.stages); };
  const auto sm_blocks = [&] { return std::min(blocks_that_fit(gpu, block_bytes()), kSmWarps / schedule.block_warps); };
  if (sm_blocks() * schedule.block_warps < kSmWarps) schedule.stages = 2;
  while (sm_blocks() < 2 && Part::kHeadWarps == 1 && schedule.block_warps > 1) --schedule.block_warps;
  schedule.spread(attention, gpu, sm_blocks(), block_bytes(), schedule.block_warps / Part::kHeadWarps);
  schedule.can_append = attention.query_tokens == 1 && schedule.row_groups == 1;
  return schedule;
}

/// TMA and PDL came with the same GPUs.
template <class Part>
void launch_ranges(std::type_identity<Part>, const Attention& attention, const kv::AppendOperation& append,
                   const AttentionSchedule& schedule, const PartialResults& results, bool pdl, const Queue& queue) {
  const auto one_tile = pdl ? &attend_ranges<Part, 1, true> : &attend_ranges<Part, 1, false>;
  const auto most_tiles =
      pdl ? &attend_ranges<Part, kMostTiles<Part>, true> : &attend_ranges<Part, kMostTiles<Part>, false>;
  const int block_ranges = schedule.block_warps / Part::kHeadWarps;
  launch(schedule.tiles == 1 ? one_tile : most_tiles,
         {.grid = dim3(ceil_div(schedule.ranges.count, block_ranges), attention.cache.heads, schedule.row_groups),
          .threads = schedule.block_warps * kLanes,
          .shared_bytes = schedule.shared_bytes,
          .pdl = pdl},
         queue, attention, append, schedule, results);
}

}  // namespace

void AttentionSchedule::spread(const Attention& attention, const GpuProperties& gpu, int sm_blocks, int block_bytes,
                               int block_ranges) {
  // Under PDL, blocks crowd the SMs that are free first. So each asks for enough memory that no further one fits.
  shared_bytes = std::max(block_bytes, gpu.shared_bytes_per_multiprocessor / (sm_blocks + 1));
  const int range_blocks = gpu.multiprocessors * sm_blocks / (attention.cache.heads * row_groups);
  ranges = kv::Ranges::of(attention, std::max(range_blocks, 1) * block_ranges);
  may_cut = attention.table_pages > 1 && attention.splits != 1 && ranges.count > 1;
}

AttentionSchedule attention_schedule(const Attention& attention, const GpuProperties& gpu) {
  if (attention.cache.shape.is_latent()) return latent_schedule(attention, gpu);
  return with_part(attention.cache.shape, [&](auto part) { return schedule_for(part, attention, gpu); });
}

std::size_t attention_workspace_bytes(const Attention& attention, const AttentionSchedule& schedule) {
  const std::size_t slots = schedule.may_cut ? schedule.ranges.count + attention.sequences : 0;
  return slots * PartialResults(attention, nullptr).slot_floats() * sizeof(float);
}

void attend(const Attention& attention, const kv::AppendOperation& append, const AttentionSchedule& schedule,
            float* workspace, const Queue& queue) {
  const bool pdl = takes_pdl(&merge_segments, queue.device);
  const PartialResults results(attention, workspace);
  if (attention.cache.shape.is_latent()) {
    launch_latent(attention, schedule, workspace, pdl, queue);
  } else {
    with_part(attention.cache.shape,
              [&](auto part) { launch_ranges(part, attention, append, schedule, results, pdl, queue); });
  }
  if (!schedule.may_cut) return;
  // This counts on sequences of about one length, and gives each thread about four parts.
  int ways = std::min<int>(kLanes, std::bit_ceil<unsigned>(ceil_div(schedule.ranges.count, 4 * attention.sequences)));
  const int resident_blocks = kMergeSmBlocks * gpu_properties(queue.device).multiprocessors;
  // Fewer ways may save a wave of blocks. But they change the order of sums, which fixed splits keep in every batch.
  while (attention.splits == 0 && ways > 1 && merge_blocks(results, ways) * attention.sequences > resident_blocks)
    ways /= 2;
  const int blocks = merge_blocks(results, ways);
  launch(&merge_segments, {.grid = dim3(blocks * attention.sequences), .threads = kMergeThreads, .pdl = pdl}, queue,
         attention, schedule.ranges, results, ways, blocks);
}

}  // namespace welter::cuda
