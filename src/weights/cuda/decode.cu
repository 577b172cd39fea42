// Kernels that decode to global memory. They read tiles in place: the many warps in flight hide the latency.
#include "weights/cuda/passes.hpp"
#include "weights/layout/tile_decoder.hpp"

namespace welter::cuda {
namespace {

using namespace layout;

/// Calls `body` with a decoder for each tile that this thread's warpgroup takes.
template <class Code, class Body>
__device__ __forceinline__ void for_tiles(const Sections& matrix, const Body& body) {
  DecodeTable table = matrix.table;
  if constexpr (Code::kHasTable) {
    __shared__ Words<4> entries[(1 << kMaxCodeBits) / 4];
    static_assert(sizeof(entries) / sizeof(entries[0]) <= kDecodeThreads);
    if (threadIdx.x * sizeof(entries[0]) < table.bytes())
      entries[threadIdx.x] = load<Words<4>>(table.entries, threadIdx.x);
    __syncthreads();
    table.entries = reinterpret_cast<const std::byte*>(entries);
  }
  constexpr unsigned kWarpgroups = kDecodeThreads / kTileThreads;
  const Geometry& geometry = matrix.geometry;
  const int thread = threadIdx.x % kTileThreads;
  const unsigned column_tiles = geometry.column_tiles();
  const auto tiles = static_cast<unsigned>(geometry.tiles());
  for (unsigned tile = blockIdx.x * kWarpgroups + threadIdx.x / kTileThreads; tile < tiles;
       tile += gridDim.x * kWarpgroups) {
    const int row_tile = tile / column_tiles;
    const int column_tile = tile % column_tiles;
    TileDecoder<Code> decoder(matrix.tile<Code>(row_tile, column_tile), thread,
                              matrix.thread_palettes<Code>(row_tile, thread), table);
    body(decoder, row_tile, column_tile);
  }
}

/// Transposes four words between the four lanes that hold the same row.
__device__ __forceinline__ void transpose(Words<4>& words) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = (threadIdx.x & distance) != 0;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      Word& first = words[distance == 1 ? 2 * pair : pair];
      Word& second = words[(distance == 1 ? 2 * pair : pair) + distance];
      const Word received = __shfl_xor_sync(~0U, upper ? first : second, distance);
      first = upper ? received : first;
      second = upper ? second : received;
    }
  }
}

/// Stores a step. After a transposition a lane has eight neighbouring weights, and four lanes fill two sectors.
__device__ __forceinline__ void store_step(const StepWeights& step, const Geometry& geometry, int first_row,
                                           int first_column, bool aligned, Bf16* weights) {
#pragma unroll
  for (int piece = 0; piece < 4; ++piece) {
    const int quad = piece / 2 + piece % 2 * 4;
    Words<4> words{{step.pair(quad, 0), step.pair(quad, 1), step.pair(quad + 2, 0), step.pair(quad + 2, 1)}};
    transpose(words);
    const int row = first_row + row_of(quad);
    const int column = first_column + column_of(0, quad, 0) + threadIdx.x % kRowThreads * 8;
    if (row >= geometry.out_features || column >= geometry.in_features) continue;
    Bf16* to = weights + std::int64_t{row} * geometry.in_features + column;
    if (aligned) {
      __stcs(reinterpret_cast<uint4*>(to), uint4{words[0], words[1], words[2], words[3]});
    } else {
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        if (column + index < geometry.in_features) to[index] = static_cast<Bf16>(words[index / 2] >> index % 2 * 16);
      }
    }
  }
}

template <class Code>
__global__ void __launch_bounds__(kDecodeThreads, 1) decode(const __grid_constant__ Sections matrix, Bf16* weights) {
  const bool aligned = matrix.geometry.in_features % 8 == 0 && reinterpret_cast<std::uintptr_t>(weights) % 16 == 0;
  for_tiles<Code>(matrix, [&](TileDecoder<Code>& decoder, int row_tile, int column_tile) {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      if (step == matrix.geometry.steps_in(column_tile)) break;
      store_step(decoder.decode(step), matrix.geometry, row_tile * kTileRows + first_row_of(threadIdx.x % kTileThreads),
                 column_tile * kTileColumns + step * kStepColumns, aligned, weights);
    }
  });
}

template <class Target>
__global__ void __launch_bounds__(kDecodeThreads, 1)
    transcode(const __grid_constant__ Sections matrix, std::byte* codes) {
  for_tiles<HuffmanCode>(matrix, [&](TileDecoder<HuffmanCode>& decoder, int row_tile, int column_tile) {
    const std::int64_t first_step = matrix.geometry.step_index(row_tile, column_tile);
    decoder.transcode<Target>(codes + first_step * Target::CodePlane::kStepBytes);
  });
}

template <class Code>
__global__ void __launch_bounds__(kElementThreads)
    gather_rows(const __grid_constant__ Sections matrix, const std::int64_t* rows, std::int64_t count, Bf16* out) {
  constexpr Bf16 kNan = 0x7fc0;
  const Geometry& geometry = matrix.geometry;
  const int row_parts = geometry.column_tiles() * kRowThreads;
  for (std::int64_t index = std::int64_t{blockIdx.x} * kElementThreads + threadIdx.x; index < count * row_parts;
       index += std::int64_t{gridDim.x} * kElementThreads) {
    const std::int64_t row = rows[index / row_parts];
    const auto part = static_cast<int>(index % row_parts);
    Bf16* out_row = out + index / row_parts * geometry.in_features;
    if (row >= 0 && row < geometry.out_features) {
      decode_row_part<Code>(matrix, static_cast<int>(row), part / kRowThreads, part % kRowThreads, out_row);
    } else {
      for (int column = part; column < geometry.in_features; column += row_parts) out_row[column] = kNan;
    }
  }
}

}  // namespace

DecodeKernel decode_kernel(Layout layout) {
  return with_code(layout, [](auto code) { return &decode<decltype(code)>; });
}

TranscodeKernel transcode_kernel(Layout target) {
  if (target == Layout::dense) return &transcode<DenseCode>;
  return &transcode<PaletteCode>;
}

GatherKernel gather_rows_kernel(Layout layout) {
  return with_code(layout, [](auto code) { return &gather_rows<decltype(code)>; });
}

}  // namespace welter::cuda
