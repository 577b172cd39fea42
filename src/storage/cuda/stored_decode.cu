#include "base/cuda/launch.hpp"
#include "storage/cuda/stored_decode.hpp"

namespace welter::cuda {
namespace {

constexpr int kJoinThreads = 256;
constexpr int kJoinBlocksPerChunk = 64;
constexpr int kTileWarps = 4;
constexpr int kTileBlocksPerChunk = 128;

/// A block is one warp, for plane y of chunk x. A stream is a chain of dependent steps, so speed comes from having
/// many chunks in flight.
__global__ void __launch_bounds__(stored::kThreads) decode_streams(const StoredChunk* chunks, int* is_damaged) {
  __shared__ stored::WarpMemory memory;
  const StoredChunk& chunk = chunks[blockIdx.x];
  if (chunk.map.planes[blockIdx.y].level_count == 0) return;
  if (!stored::PlaneDecoder(chunk, blockIdx.y, memory).decode() && threadIdx.x == 0) *is_damaged = 1;
}

__global__ void __launch_bounds__(kJoinThreads) join_chunks(const StoredChunk* chunks) {
  stored::join_values(chunks[blockIdx.x], blockIdx.y * kJoinThreads + threadIdx.x, kJoinBlocksPerChunk * kJoinThreads);
}

__global__ void __launch_bounds__(kMaskWords * 32) describe_chunks(RestingValues values) {
  if (threadIdx.x < kMapWords) describe_chunk(values, blockIdx.x, threadIdx.x);
}

template <stored::Pass kPass>
__global__ void __launch_bounds__(kTileWarps* stored::kThreads)
    pass_over_tiles(const StoredDifferences* chunks, int* is_damaged) {
  const StoredDifferences& chunk = chunks[blockIdx.x];
  for (unsigned tile = blockIdx.y * kTileWarps + threadIdx.x / stored::kThreads; tile < tile_count(chunk.map);
       tile += kTileBlocksPerChunk * kTileWarps) {
    if (!stored::pass_over_tile<kPass>(chunk, tile)) *is_damaged = 1;
  }
}

}  // namespace

void decode_stored_chunks(const StoredChunk* chunks, unsigned count, unsigned float_chunks, int* is_damaged,
                          const Queue& queue) {
  launch(decode_streams, {dim3(count, 1 + codec::kMaxTailPlanes), stored::kThreads}, queue, chunks, is_damaged);
  if (float_chunks > 0) launch(join_chunks, {dim3(float_chunks, kJoinBlocksPerChunk), kJoinThreads}, queue, chunks);
}

void decode_resting(const RestingValues& values, const Queue& queue) {
  // So many blocks have a thread for each column of a chunk, and for each byte that follows its last group.
  constexpr unsigned kJoinBlocks = kRestingChunkValues / codec::kGroupRows / kJoinThreads;
  static_assert(kJoinBlocks <= kJoinBlocksPerChunk && kJoinBlocks * kJoinThreads >= 4 * codec::kGroupValues);
  auto* chunks = reinterpret_cast<StoredChunk*>(values.scratch);
  // These bytes never left memory, so nobody reads the flag for damage. It lies behind the descriptions.
  int* is_damaged = reinterpret_cast<int*>(chunks + values.chunks);
  launch(describe_chunks, {dim3(values.chunks), kMaskWords * 32}, queue, values);
  launch(decode_streams, {dim3(values.chunks, 1 + codec::kMaxTailPlanes), stored::kThreads}, queue, chunks, is_damaged);
  launch(join_chunks, {dim3(values.chunks, kJoinBlocks), kJoinThreads}, queue, chunks);
}

void apply_differences(const StoredDifferences* chunks, unsigned count, int* is_damaged, const Queue& queue) {
  using enum stored::Pass;
  for (const auto kernel :
       {pass_over_tiles<count_classes>, pass_over_tiles<place_symbols>, pass_over_tiles<move_values>}) {
    launch(kernel, {dim3(count, kTileBlocksPerChunk), kTileWarps * stored::kThreads}, queue, chunks, is_damaged);
  }
}

}  // namespace welter::cuda
