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

void apply_differences(const StoredDifferences* chunks, unsigned count, int* is_damaged, const Queue& queue) {
  using enum stored::Pass;
  for (const auto kernel :
       {pass_over_tiles<count_classes>, pass_over_tiles<place_symbols>, pass_over_tiles<move_values>}) {
    launch(kernel, {dim3(count, kTileBlocksPerChunk), kTileWarps * stored::kThreads}, queue, chunks, is_damaged);
  }
}

}  // namespace welter::cuda
