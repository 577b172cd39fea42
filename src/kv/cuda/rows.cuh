// The rows of attention: which queries a warp has, and where their results go.
#pragma once

#include "base/cuda/ptx/pairs.cuh"
#include "kv/attention.hpp"

namespace welter::cuda {

inline constexpr int kTileQueries = 8;

/// One head of one of a sequence's query tokens.
struct QueryRow {
  int query;
  int head;

  /// Row r of a key-value head is head r % group of query r / group.
  __device__ static QueryRow of(int row, int head, int group) { return {row / group, head * group + row % group}; }
};

/// 2 to the power of `exponent`. Unlike `exp2f`, it spends no instructions on subnormal results, which it makes zero.
__device__ __forceinline__ float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

/// Each segment that is not a whole sequence has one *slot*, numbered by its range plus its sequence. No two segments
/// get the same number, and those of a sequence are consecutive. A slot has a row for each head of each query token.
/// A row holds the weighted sums of the values, and then the `Softmax`. It is a whole number of 32-byte sectors.
struct PartialResults {
  static constexpr int kSoftmaxFloats = 8;

  float* memory;
  int slot_rows;
  int row_floats;

  PartialResults(const kv::Attention& attention, float* workspace)
      : memory(workspace),
        slot_rows(attention.query_tokens * attention.query_heads),
        row_floats(attention.cache.shape.value_channels + kSoftmaxFloats) {}

  [[nodiscard]] WELTER_HOST_DEVICE std::int64_t slot_floats() const { return std::int64_t{slot_rows} * row_floats; }

  /// The channel at a place in a row. A lane of the latent kernel has 16 neighbouring channels, so there the fours of
  /// each slab are transposed, and each store fills whole sectors.
  [[nodiscard]] __device__ static int channel_at(int place, kv::HeadShape shape) {
    return shape.is_latent() ? (place & ~60) | (place & 12) << 2 | (place & 48) >> 2 : place;
  }

  [[nodiscard]] __device__ float* row(int range, int sequence, int index) const {
    return memory + (range + sequence) * slot_floats() + std::int64_t{index} * row_floats;
  }
};

/// Writes eight channels of an output.
__device__ __forceinline__ void store_octet(Bf16* out, const float (&values)[8]) {
  *reinterpret_cast<uint4*>(out) = {ptx::round_pair(values[0], values[1]), ptx::round_pair(values[2], values[3]),
                                    ptx::round_pair(values[4], values[5]), ptx::round_pair(values[6], values[7])};
}

}  // namespace welter::cuda
