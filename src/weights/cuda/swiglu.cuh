#pragma once

#include <cuda_bf16.h>

namespace welter::cuda {

/// silu(x) * y, rounding to BF16 wherever separate operations would.
__device__ __forceinline__ __nv_bfloat16 swiglu(__nv_bfloat162 gate_and_up) {
  const float gate = __low2float(gate_and_up);
  return __hmul(__float2bfloat16_rn(__fdividef(gate, 1.0F + __expf(-gate))), gate_and_up.y);
}

}  // namespace welter::cuda
