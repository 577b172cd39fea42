// The instruction sets that kernels are built for.
#pragma once

namespace welter::simd {

/// Each includes those before it. The header of the same name says which features it stands for.
enum class Isa { portable, avx2, avx512, avx512_vbmi2 };

}  // namespace welter::simd
