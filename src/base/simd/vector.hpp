// The SIMD layer of the codec and the CPU's products, whose kernels are written once for any width of vector.
//
// A source file first includes one of portable.hpp, neon.hpp, avx2.hpp and avx512.hpp. That gives it a struct of
// operations to instantiate kernels with, and WELTER_SIMD, the attribute that enables them in a function. Compiler
// flags would also reach shared inline functions, and the linker may keep that copy for a processor that cannot run it.
// For the same reason, everything here is local to the file that includes it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/simd/isa.hpp"

namespace welter::simd {

template <class T, int kCount>
struct VectorOf {
  using Type [[gnu::vector_size(kCount * sizeof(T))]] = T;
};

template <int kBytes>
struct Vectors {
  static constexpr int kVectorBytes = kBytes;
  using Bytes = typename VectorOf<std::uint8_t, kBytes>::Type;
  using Pairs = typename VectorOf<std::uint16_t, kBytes / 2>::Type;
  using Words = typename VectorOf<std::uint32_t, kBytes / 4>::Type;
  using Floats = typename VectorOf<float, kBytes / 4>::Type;
};

template <class Vector>
WELTER_SIMD static Vector load_vector(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
WELTER_SIMD static void store_vector(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

}  // namespace welter::simd
