// Registers that hold two BF16 values.
#pragma once

#include <cstdint>

namespace welter::cuda::ptx {

/// Rounds to nearest. `first` goes to the low half.
__device__ __forceinline__ std::uint32_t round_pair(float first, float second) {
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

/// Transposes an 8x8 matrix, of which each four lanes hold a row.
__device__ __forceinline__ std::uint32_t transposed(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace welter::cuda::ptx
