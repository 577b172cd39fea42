#ifdef __x86_64__
#include <immintrin.h>

#define WELTER_SIMD __attribute__((target("avx2,fma,bmi,bmi2,popcnt")))
#include "cpu/decode_kernel.hpp"
#include "cpu/kernels.hpp"
#include "cpu/product_kernel.hpp"

namespace welter::cpu {
namespace {

struct Avx2 {
  using Words = layout::Word __attribute__((vector_size(32)));
  using Floats = float __attribute__((vector_size(32)));
  static constexpr int kMostTokens = 4;
  static constexpr int kAccumulators = 8;
  static constexpr bool kHasGather = true;

  WELTER_SIMD static __m256i raw(Words words) { return reinterpret_cast<__m256i>(words); }
  WELTER_SIMD static Words words(__m256i bits) { return reinterpret_cast<Words>(bits); }

  WELTER_SIMD static Words repeat(const std::byte* sixteen) {
    return words(_mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(sixteen))));
  }
  WELTER_SIMD static Words gather(const std::byte* base, Words offsets) {
    return words(_mm256_i32gather_epi32(reinterpret_cast<const int*>(base), raw(offsets), 1));
  }
  WELTER_SIMD static Words look_up(Words table, Words index) {
    return words(_mm256_shuffle_epi8(raw(table), raw(index)));
  }
  WELTER_SIMD static Words zip_low_bytes(Words a, Words b) { return words(_mm256_unpacklo_epi8(raw(a), raw(b))); }
  WELTER_SIMD static Words zip_high_bytes(Words a, Words b) { return words(_mm256_unpackhi_epi8(raw(a), raw(b))); }
  WELTER_SIMD static Words zip_low_words(Words a, Words b) { return words(_mm256_unpacklo_epi32(raw(a), raw(b))); }
  WELTER_SIMD static Words zip_high_words(Words a, Words b) { return words(_mm256_unpackhi_epi32(raw(a), raw(b))); }
  WELTER_SIMD static Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
};

}  // namespace

Kernels avx2_kernels() { return {"avx2", ProductKernel<Avx2>::run, DecodeKernel<Avx2>::run}; }

}  // namespace welter::cpu
#endif
