// SwiGLU, in each of the roundings that `Epilogue` names.
#pragma once

#include <cuda_bf16.h>

#include "welter/product.hpp"

namespace welter::cuda {

/// silu(x) * y, rounding to BF16 wherever separate operations would.
__device__ __forceinline__ __nv_bfloat16 swiglu(__nv_bfloat162 gate_and_up) {
  const float gate = __low2float(gate_and_up);
  return __hmul(__float2bfloat16_rn(__fdividef(gate, 1.0F + __expf(-gate))), gate_and_up.y);
}

/// `epilogue` is `swiglu_eager` or `swiglu_compiled`.
__device__ __forceinline__ __nv_bfloat16 swiglu_like(Epilogue epilogue, __nv_bfloat162 gate_and_up) {
  const float gate = __low2float(gate_and_up);
  const float divisor = 1.0F + expf(-gate);
  float silu;
  asm("div.full.f32 %0, %1, %2;" : "=f"(silu) : "f"(gate), "f"(divisor));  // This is how Triton divides.
  if (epilogue == Epilogue::swiglu_eager) {
    // One step of Newton's method gives IEEE's quotient, without the subroutine call that `/` would put into the
    // kernel. A remainder of zero or NaN leaves the quotient as it is, with its sign.
    const float remainder = fmaf(-silu, divisor, gate);
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(divisor));
    silu = __bfloat162float(__float2bfloat16_rn(fabsf(remainder) > 0 ? fmaf(remainder, reciprocal, silu) : silu));
  }
  return __float2bfloat16_rn(silu * __high2float(gate_and_up));
}

}  // namespace welter::cuda
