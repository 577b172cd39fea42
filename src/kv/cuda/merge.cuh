// The kernel that merges the results over parts of a sequence.
#pragma once

#include "base/cuda/ptx/barrier.cuh"
#include "kv/cuda/rows.cuh"
#include "kv/ranges.hpp"

namespace welter::cuda {

/// Four channels of one query over some of its tokens.
struct PartialQuad {
  kv::Softmax softmax;
  float4 sums{};

  __device__ __forceinline__ void merge(const kv::Softmax& other, const float4& added) {
    const auto [mine, theirs] = softmax.merge(other);
    sums = {sums.x * mine + added.x * theirs, sums.y * mine + added.y * theirs, sums.z * mine + added.z * theirs,
            sums.w * mine + added.w * theirs};
  }
};

inline constexpr int kMergeThreads = 256;
inline constexpr int kMergeSmBlocks = 4;

/// The blocks of one sequence: each thread has four channels of one row.
WELTER_HOST_DEVICE int merge_blocks(const PartialResults& results, int ways) {
  return static_cast<int>(ceil_div<std::int64_t>(
      std::int64_t{results.slot_rows} * ((results.row_floats - PartialResults::kSoftmaxFloats) / 4),
      kMergeThreads / ways));
}

/// `ways` threads divide the parts among them, so that few loads wait for one another. It is a power of two.
static __global__ void __launch_bounds__(kMergeThreads, kMergeSmBlocks)
    merge_segments(const __grid_constant__ kv::Attention attention, const kv::Ranges ranges,
                   const PartialResults results, int ways, int sequence_blocks) {
  __shared__ float4 sums[kMergeThreads];
  __shared__ float2 softmaxes[kMergeThreads];
  ptx::allow_next_kernel();  // The next GEMM then loads its weights while attention ends.
  // The attention kernel lets this one start only after its own wait, so the lengths are already there.
  const int index = blockIdx.x / sequence_blocks;
  const kv::RangeSpan span = ranges.span(attention, index);
  const kv::SequenceView sequence = attention.sequence(index);
  // The next kernel waits only for this one, so one block must outlast the attention kernel in any case.
  if (span.count > 1 || blockIdx.x == 0) ptx::wait_for_previous_kernel();
  if (span.count <= 1) return;

  const int channels = attention.cache.shape.value_channels;
  const int way_threads = kMergeThreads / ways;
  const int way = threadIdx.x / way_threads;
  const int quad = blockIdx.x % sequence_blocks * way_threads + threadIdx.x % way_threads;
  const int row = quad / (channels / 4);
  const int place = quad % (channels / 4) * 4;
  const int query = row / attention.query_heads;
  const bool has_row = query < kv::lesser(sequence.queries, attention.query_tokens);
  PartialQuad whole;
  const float* part = results.row(span.first + way, index, row);
#pragma unroll 4
  for (int done = way; has_row && done < span.count; done += ways, part += ways * results.slot_floats()) {
    const float2 softmax = *reinterpret_cast<const float2*>(part + channels);
    whole.merge({softmax.x, softmax.y}, *reinterpret_cast<const float4*>(part + place));
  }
  for (int half = ways / 2; half > 0; half /= 2) {
    if (half >= span.count) continue;  // Those ways have no part.
    if (way >= half && way < 2 * half) {
      sums[threadIdx.x] = whole.sums;
      softmaxes[threadIdx.x] = {whole.softmax.peak, whole.softmax.weight};
    }
    __syncthreads();
    const int other = threadIdx.x + half * way_threads;
    if (way < half) whole.merge({softmaxes[other].x, softmaxes[other].y}, sums[other]);
  }
  if (way > 0 || !has_row) return;
  const int head = row % attention.query_heads;
  const int channel = PartialResults::channel_at(place, attention.cache.shape);
  const float scale = attention.output_scale(whole.softmax.peak, whole.softmax.weight, head);
  *reinterpret_cast<uint2*>(attention.output(sequence.first_query + query, head) + channel) = {
      ptx::round_pair(whole.sums.x * scale, whole.sums.y * scale),
      ptx::round_pair(whole.sums.z * scale, whole.sums.w * scale)};
}

}  // namespace welter::cuda
