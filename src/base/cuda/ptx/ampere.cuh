// The store, copy and MMA instructions that every GPU from sm_80 on has.
#pragma once

#include <cstdint>

namespace welter::cuda::ptx {

/// Stores under a predicate, never behind a branch: an epilogue has hundreds of them, and past some number of
/// branches the compiler stops proving that a warp is converged.
__device__ __forceinline__ void store_if(bool wanted, void* to, std::uint16_t bits) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(int{wanted}), "l"(to),
               "h"(bits));
}
__device__ __forceinline__ void store_if(bool wanted, void* to, std::uint32_t bits) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(int{wanted}), "l"(to),
               "r"(bits));
}

/// Starts copying 16 bytes to shared memory.
__device__ __forceinline__ void copy_async(void* to, const void* from) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(to))),
      "l"(from)
      : "memory");
}

/// Like `copy_async`, under a predicate. It reads only `bytes`, and fills the rest with zeros.
__device__ __forceinline__ void copy_async_if(bool wanted, std::uint32_t to, const void* from, int bytes) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16, %3; }" ::"r"(int{wanted}),
      "r"(to), "l"(from), "r"(bytes)
      : "memory");
}

__device__ __forceinline__ void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `pending` of this thread's groups of copies are in flight. The instruction takes a constant.
template <int Most>
__device__ __forceinline__ void wait_for_copies(int pending) {
  if (Most == 0 || pending >= Most) {
    asm volatile("cp.async.wait_group %0;" ::"n"(Most) : "memory");
  } else if constexpr (Most > 0) {
    wait_for_copies<Most - 1>(pending);
  }
}

/// Loads four 8x8 matrices; each eight lanes give the row addresses of one.
__device__ __forceinline__ void load_matrices(std::uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
}

/// Adds 16 rows by 16 columns of weights, times 8 tokens, to an accumulator of four values.
__device__ __forceinline__ void mma(float* accumulator, const std::uint32_t (&weights)[4],
                                    const std::uint32_t* activations) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      " {%0, %1, %2, %3};"
      : "+f"(accumulator[0]), "+f"(accumulator[1]), "+f"(accumulator[2]), "+f"(accumulator[3])
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(activations[0]), "r"(activations[1]));
}

}  // namespace welter::cuda::ptx
