// The registers that tensor cores read and write. `wgmma` and `mma.sync` arrange them alike within a warp.
#pragma once

#include "weights/cuda/gemm/arguments.hpp"
#include "weights/layout/tile_decoder.hpp"

namespace welter::cuda {

/// One product instruction takes a *slice* of 16 columns.
inline constexpr int kStepSlices = 4;

struct WeightFragments {
  std::uint32_t slices[kStepSlices][4];

  WeightFragments() = default;
  __device__ __forceinline__ explicit WeightFragments(const layout::StepWeights& weights) {
#pragma unroll
    for (int slice = 0; slice < kStepSlices; ++slice) {
#pragma unroll
      for (int index = 0; index < 4; ++index) slices[slice][index] = weights.pair(2 * slice + index % 2, index / 2);
    }
  }
};

/// A thread's accumulator: for every eight tokens a *square* of its two rows by its two tokens, row by row.
template <int Tokens>
struct Accumulator {
  static constexpr int kSquares = Tokens / 8;
  float values[4 * kSquares] = {};

  __device__ __forceinline__ float4 square(int index) const {
    return {values[4 * index], values[4 * index + 1], values[4 * index + 2], values[4 * index + 3]};
  }

  /// Stores it as a *partial*, for another block. `first` is the lane's own square 0: a warp's squares are stored lane
  /// by lane.
  __device__ __forceinline__ void store(float4* first) const {
#pragma unroll
    for (int index = 0; index < kSquares; ++index) first[index * simt::kLanes] = square(index);
  }

  __device__ __forceinline__ void load(const float4* first) {
#pragma unroll
    for (int index = 0; index < kSquares; ++index) {
      const float4 partial = first[index * simt::kLanes];
      values[4 * index] = partial.x;
      values[4 * index + 1] = partial.y;
      values[4 * index + 2] = partial.z;
      values[4 * index + 3] = partial.w;
    }
  }

  __device__ __forceinline__ void add_square(int index, float4 addend) {
    values[4 * index] += addend.x;
    values[4 * index + 1] += addend.y;
    values[4 * index + 2] += addend.z;
    values[4 * index + 3] += addend.w;
  }

  /// Adds partials, in order. Loads go out in batches, as many as the registers hold, since each batch is a wait.
  __device__ __forceinline__ void add(const float4* first, int parts, int part_stride) {
    constexpr int kBatchSquares = kSquares <= 8 ? 8 : 12;
    constexpr int kRun = kSquares < kBatchSquares ? kSquares : kBatchSquares;
    constexpr int kBatchParts = kBatchSquares / kRun;
#pragma unroll 1
    for (int first_part = 0; first_part < parts; first_part += kBatchParts) {
#pragma unroll
      for (int first_square = 0; first_square < kSquares; first_square += kRun) {
        const int count = kBatchParts * min(kRun, kSquares - first_square);
        float4 addends[kBatchSquares];
#pragma unroll
        for (int index = 0; index < count; ++index) {
          const int part = min(first_part + index / kRun, parts - 1);
          addends[index] = first[part * part_stride + (first_square + index % kRun) * simt::kLanes];
        }
#pragma unroll
        for (int index = 0; index < count; ++index) {
          add_square(first_square + index % kRun, first_part + index / kRun < parts ? addends[index] : float4{});
        }
        if (kRun < kSquares) __syncwarp();  // Keeps the compiler from starting the next batch's loads early.
      }
    }
  }
};

/// A stage of weights in shared memory holds one tile for each consumer: all low planes, all code planes, all palettes
/// or headers, and all tails. In memory too, these parts of a column of tiles are neighbours, so one copy brings each.
template <class Code>
struct WeightStage {
  static constexpr int kLowBytes = layout::kTileSteps * layout::LowPlane::kStepBytes;
  static constexpr int kPlaneBytes = kLowBytes + layout::kTileSteps * Code::CodePlane::kStepBytes;
  static constexpr int kFixedBytes = kPlaneBytes + kTilePaletteBytes;
  static constexpr int kRowsBytes = [] {
    if constexpr (layout::HasTileHeaders<Code>) return int{sizeof(typename Code::TileHeader)};
    return kTilePaletteBytes;
  }();

  int consumers;
  int slot_bytes;

  __device__ static int low(int place) { return place * kLowBytes; }
  __device__ int codes(int place) const { return consumers * kLowBytes + place * (kPlaneBytes - kLowBytes); }
  __device__ int rows(int place) const { return consumers * kPlaneBytes + place * kRowsBytes; }
  __device__ int tail(int place) const { return consumers * kFixedBytes + place * (slot_bytes - kFixedBytes); }
};

}  // namespace welter::cuda
