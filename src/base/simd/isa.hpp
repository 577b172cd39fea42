// The instruction sets that kernels are built for.
#pragma once

namespace welter::simd {

/// Each includes those before it for the same family of processors. The header of its name lists its features.
enum class Isa { portable, avx2, avx512, avx512_vbmi2, neon };

}  // namespace welter::simd
