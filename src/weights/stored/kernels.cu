#include "base/cuda/launch.hpp"
#include "base/cuda/ptx/ampere.cuh"
#include "weights/stored/chunk_decoder.hpp"
#include "weights/stored/kernels.hpp"

namespace welter::stored {
namespace {

/// Each warp takes one chunk. Blocks are small so that some load while others decode.
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kLanes;

__device__ __forceinline__ std::int64_t chunk_of_warp() {
  return std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kLanes;
}

template <int Planes>
__global__ void __launch_bounds__(kThreads) encode_chunks(Step step, const __grid_constant__ Encoding encoding) {
  __shared__ Word counts[Planes * kSymbols];
  for (int symbol = threadIdx.x; symbol < Planes * kSymbols; symbol += kThreads) counts[symbol] = 0;
  __syncthreads();
  if (chunk_of_warp() < chunk_count(encoding.info)) {
    const ChunkEncoder<Planes> chunk(encoding, chunk_of_warp());
    if (step == Step::count)
      chunk.for_symbols(threadIdx.x % kLanes, [&](int symbol) { atomicAdd(counts + symbol, 1); });
    if (step == Step::measure) chunk.measure();
    if (step == Step::write) chunk.write();
  }
  __syncthreads();
  for (int symbol = threadIdx.x; symbol < Planes * kSymbols; symbol += kThreads) {
    if (counts[symbol] != 0) atomicAdd(reinterpret_cast<unsigned long long*>(encoding.counts + symbol), counts[symbol]);
  }
}

/// A lane reads its stream at its own pace, which only shared memory serves quickly. So a warp copies its chunk there.
template <int Planes>
__global__ void __launch_bounds__(kThreads) decode_chunks(const __grid_constant__ StoredView values, std::byte* out) {
  extern __shared__ Piece shared[];
  auto* tables = reinterpret_cast<std::byte*>(shared);
  const auto copy = [](std::byte* to, const std::byte* from, int bytes, int thread, int threads) {
    for (int at = thread * kPieceBytes; at < bytes; at += threads * kPieceBytes)
      cuda::ptx::copy_async(to + at, from + at);
  };
  const StoredInfo& info = values.info;
  copy(tables, values.data, all_table_bytes(info), threadIdx.x, kThreads);
  std::byte* chunk = tables + all_table_bytes(info) + threadIdx.x / kLanes * (info.max_chunk_bytes + kSlackBytes);
  const std::int64_t index = chunk_of_warp();
  const bool has_chunk = index < chunk_count(info);
  if (has_chunk) {
    const std::int64_t start = chunk_offset(values, index);
    const auto bytes = static_cast<int>(chunk_offset(values, index + 1) - start);
    copy(chunk, values.data + start, bytes, threadIdx.x % kLanes, kLanes);
  }
  cuda::ptx::wait_for_all_copies();
  __syncthreads();
  if (has_chunk) decode_chunk<Planes>(info, tables, index, chunk, out);
}

}  // namespace

void encode_on_gpu(Step step, const Encoding& encoding, const Queue& queue) {
  const cuda::LaunchShape shape{cuda::blocks_for(chunk_count(encoding.info), kWarps), kThreads};
  with_planes(encoding.info, [&]<int Planes> { cuda::launch(encode_chunks<Planes>, shape, queue, step, encoding); });
}

void decode_on_gpu(const StoredView& values, std::byte* out, const Queue& queue) {
  const int shared_bytes = all_table_bytes(values.info) + kWarps * (values.info.max_chunk_bytes + kSlackBytes);
  const cuda::LaunchShape shape{cuda::blocks_for(chunk_count(values.info), kWarps), kThreads, shared_bytes};
  with_planes(values.info, [&]<int Planes> { cuda::launch(decode_chunks<Planes>, shape, queue, values, out); });
}

}  // namespace welter::stored
