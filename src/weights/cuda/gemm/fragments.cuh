// The registers that tensor cores read and write. `wgmma` and `mma.sync` arrange them alike within a warp.
#pragma once

#include "weights/cuda/gemm/arguments.hpp"
#include "weights/layout/tile_decoder.hpp"

namespace welter::cuda {

/// One MMA instruction takes a *slice* of 16 columns.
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

/// A thread's accumulator. For every eight tokens it has one C *fragment* of four values: the thread's two rows by its
/// two tokens, row by row.
template <int Tokens>
struct Accumulator {
  static constexpr int kFragments = Tokens / 8;
  float values[4 * kFragments] = {};

  __device__ __forceinline__ float4 fragment(int index) const {
    return {values[4 * index], values[4 * index + 1], values[4 * index + 2], values[4 * index + 3]};
  }

  /// Stores the accumulator as a partial sum for another block. `first` is the place of this lane's first fragment. The
  /// 32 lanes' copies of a fragment lie side by side.
  __device__ __forceinline__ void store(float4* first) const {
#pragma unroll
    for (int index = 0; index < kFragments; ++index) first[index * simt::kLanes] = fragment(index);
  }

  __device__ __forceinline__ void load(const float4* first) {
#pragma unroll
    for (int index = 0; index < kFragments; ++index) {
      const float4 partial = first[index * simt::kLanes];
      values[4 * index] = partial.x;
      values[4 * index + 1] = partial.y;
      values[4 * index + 2] = partial.z;
      values[4 * index + 3] = partial.w;
    }
  }

  __device__ __forceinline__ void add_fragment(int index, float4 addend) {
    values[4 * index] += addend.x;
    values[4 * index + 1] += addend.y;
    values[4 * index + 2] += addend.z;
    values[4 * index + 3] += addend.w;
  }

  /// Adds partial sums in order. Each batch of loads costs one wait for memory, so a batch is as large as the registers
  /// allow.
  template <int BatchFragments = (kFragments <= 8 ? 8 : 12)>
  __device__ __forceinline__ void add(const float4* first, int parts, int part_stride) {
    constexpr int kRun = kFragments < BatchFragments ? kFragments : BatchFragments;
    constexpr int kBatchParts = BatchFragments / kRun;
#pragma unroll 1
    for (int first_part = 0; first_part < parts; first_part += kBatchParts) {
#pragma unroll
      for (int first_fragment = 0; first_fragment < kFragments; first_fragment += kRun) {
        const int count = kBatchParts * min(kRun, kFragments - first_fragment);
        float4 addends[BatchFragments];
#pragma unroll
        for (int index = 0; index < count; ++index) {
          const int part = min(first_part + index / kRun, parts - 1);
          addends[index] = first[part * part_stride + (first_fragment + index % kRun) * simt::kLanes];
        }
#pragma unroll
        for (int index = 0; index < count; ++index) {
          add_fragment(first_fragment + index % kRun, first_part + index / kRun < parts ? addends[index] : float4{});
        }
        if (kRun < kFragments) __syncwarp();  // This keeps the compiler from hoisting the next batch's loads.
      }
    }
  }
};

/// A stage of weights in shared memory holds one tile for each consumer: first all low planes, then all code planes,
/// all palettes or headers, and all tails. The same parts of neighbouring tiles are adjacent in global memory too, so
/// one copy loads each part for all consumers.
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
  int consumer_bytes;

  __device__ static int low(int place) { return place * kLowBytes; }
  __device__ int codes(int place) const { return consumers * kLowBytes + place * (kPlaneBytes - kLowBytes); }
  __device__ int rows(int place) const { return consumers * kPlaneBytes + place * kRowsBytes; }
  __device__ int tail(int place) const { return consumers * kFixedBytes + place * (consumer_bytes - kFixedBytes); }
};

}  // namespace welter::cuda
