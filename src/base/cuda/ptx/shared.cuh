// Reads of shared memory by its own 32-bit addresses. Through a pointer, the compiler may add the start of shared
// memory again at each use.
#pragma once

#include <cstdint>

namespace welter::cuda::ptx {

__device__ __forceinline__ void load_shared(std::uint32_t (&to)[4], std::uint32_t address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

/// Loads four 8x8 matrices; each eight lanes give the row addresses of one.
__device__ __forceinline__ void load_shared_matrices(std::uint32_t (&to)[4], std::uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

}  // namespace welter::cuda::ptx
