// The GEMM's epilogue: it adds the bias to the accumulators, rounds them, applies SwiGLU and stores the outputs.
#pragma once

#include <cuda_bf16.h>

#include "base/cuda/ptx/ampere.cuh"
#include "weights/cuda/gemm/fragments.cuh"
#include "weights/cuda/gemm/work.cuh"
#include "weights/cuda/swiglu.cuh"

namespace welter::cuda {

/// Multiplies a whole tile's sums by their tokens' factors, if there are any. The work must have a token.
template <int Tokens>
__device__ __forceinline__ void scale_tokens(const float* scales, const Work& work, Accumulator<Tokens>& accumulator) {
  if (scales == nullptr) return;
#pragma unroll
  for (int index = 0; index < 2 * Accumulator<Tokens>::kFragments; ++index) {
    const int token = work.first_token + threadIdx.x % 4 * 2 + index / 2 * 8 + index % 2;
    const float scale = scales[min(token, work.end_token - 1)];
    float* values = accumulator.values + index / 2 * 4 + index % 2;
    values[0] *= scale;
    values[2] *= scale;
  }
}

/// The outputs of one multiplying thread: two neighbouring rows, by two tokens in every eight. With `Follows`,
/// its SwiGLU is one that `follows_engine`, and otherwise it is `Epilogue::swiglu`.
template <bool Follows = false>
class ThreadOutputs {
 public:
  /// `thread` counts the threads of the block's tiles of weights, 128 to a tile.
  __device__ __forceinline__ ThreadOutputs(const Output& output, const Work& work, int thread = threadIdx.x)
      : output_(output), first_token_(work.first_token + threadIdx.x % 4 * 2), tokens_(work.end_token - first_token_) {
    const int row = work.row_of(thread);
    column_ = gated() ? (row - work.first_row) / 2 : row - work.first_row;
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      has_row_[index] = row + index >= work.first_row && row + index < work.end_row;
      const bool has_bias = has_row_[index] && output.bias != nullptr;
      bias_[index] = has_bias ? __bfloat162float(__ushort_as_bfloat16(output.bias[row + index])) : 0.0F;
    }
  }

  __device__ static bool gates(Epilogue epilogue) {
    return Follows ? is_gated(epilogue) : epilogue == Epilogue::swiglu;
  }
  __device__ bool gated() const { return gates(output_.epilogue); }

  /// Calls `visit` with the function that applies SwiGLU to a pair. The rounding is thus chosen once for all pairs.
  template <class Visit>
  __device__ __forceinline__ void with_activation(const Visit& visit) const {
    if constexpr (!Follows) {
      visit([](__nv_bfloat162 pair) { return swiglu(pair); });
    } else if (output_.epilogue == Epilogue::swiglu_eager) {
      visit([](__nv_bfloat162 pair) { return swiglu_like(Epilogue::swiglu_eager, pair); });
    } else {
      visit([](__nv_bfloat162 pair) { return swiglu_like(Epilogue::swiglu_compiled, pair); });
    }
  }

  /// Calls `visit` with the fragment's index, which of the thread's two tokens it is, and the two rows' rounded values.
  template <int Tokens, class Visit>
  __device__ __forceinline__ void for_pairs(const Accumulator<Tokens>& accumulator, const Visit& visit) const {
#pragma unroll
    for (int index = 0; index < 2 * Accumulator<Tokens>::kFragments; ++index) {
      const float* values = accumulator.values + index / 2 * 4 + index % 2;
      visit(index / 2, index % 2, __floats2bfloat162_rn(values[0] + bias_[0], values[2] + bias_[1]));
    }
  }

  /// Stores straight to global memory. Eight lanes hold sixteen neighbouring rows of a token, which is a whole 32-byte
  /// sector. The accumulator holds every `fragment_step`-th fragment of the tile, from `first_fragment` up to
  /// `end_fragment`.
  template <int Tokens>
  __device__ __forceinline__ void store(const Accumulator<Tokens>& accumulator, int first_fragment = 0,
                                        int fragment_step = 1, int end_fragment = Tokens / 8) const {
    const int tokens = min(tokens_, 8 * end_fragment);
    Bf16* y = output_.y + first_token_ * output_.stride + column_;
    const auto for_tokens = [&](const auto& store) {
      for_pairs(accumulator, [&](int fragment, int second, __nv_bfloat162 pair) {
        const int token = 8 * (first_fragment + fragment * fragment_step) + second;
        store(token < tokens, y + token * output_.stride, pair);
      });
    };
    const bool word_aligned = reinterpret_cast<std::uintptr_t>(y) % 4 == 0 && output_.stride % 2 == 0;
    if (gated()) {
      with_activation([&](const auto& activate) __attribute__((always_inline)) {
        for_tokens([&](bool exists, Bf16* to, __nv_bfloat162 pair) {
          ptx::store_if(exists && has_row_[1], to, __bfloat16_as_ushort(activate(pair)));
        });
      });
    } else if (__all_sync(~0U, has_row_[0] && has_row_[1] && word_aligned)) {
      for_tokens([](bool exists, Bf16* to, __nv_bfloat162 pair) {
        ptx::store_if(exists, to, reinterpret_cast<const std::uint32_t&>(pair));
      });
    } else {
      for_tokens([&](bool exists, Bf16* to, __nv_bfloat162 pair) {
        ptx::store_if(exists && has_row_[0], to, __bfloat16_as_ushort(pair.x));
        ptx::store_if(exists && has_row_[1], to + 1, __bfloat16_as_ushort(pair.y));
      });
    }
  }

 private:
  const Output& output_;
  int first_token_;
  int tokens_;
  int column_;
  bool has_row_[2];
  float bias_[2];
};

}  // namespace welter::cuda
