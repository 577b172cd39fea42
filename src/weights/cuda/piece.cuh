// Neighbouring values of a token, which a thread loads or stores in one instruction.
#pragma once

#include <cuda_bf16.h>

#include "welter/bf16.hpp"

namespace welter::cuda {

template <int Values>
struct alignas(Values * sizeof(Bf16)) Piece {
  Bf16 values[Values];

  __device__ float operator[](int at) const { return __bfloat162float(__ushort_as_bfloat16(values[at])); }
  __device__ void set(int at, float value) { values[at] = __bfloat16_as_ushort(__float2bfloat16(value)); }
};

}  // namespace welter::cuda
