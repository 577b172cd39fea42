#ifdef __x86_64__
#include <immintrin.h>

#define WELTER_SIMD __attribute__((target("avx512f,avx512bw,avx512vl,fma,bmi,bmi2,popcnt")))
#include "cpu/decode_kernel.hpp"
#include "cpu/kernels.hpp"
#include "cpu/product_kernel.hpp"

namespace welter::cpu {
namespace {

struct Avx512 {
  using Words = layout::Word __attribute__((vector_size(64)));
  using Floats = float __attribute__((vector_size(64)));
  static constexpr int kMostTokens = 8;
  static constexpr int kAccumulators = 16;
  static constexpr bool kHasGather = true;
  /// The unmasked forms of some intrinsics draw false warnings from GCC 12.
  static constexpr __mmask16 kAll = 0xffff;

  WELTER_SIMD static __m512i raw(Words words) { return reinterpret_cast<__m512i>(words); }
  WELTER_SIMD static Words words(__m512i bits) { return reinterpret_cast<Words>(bits); }

  WELTER_SIMD static Words repeat(const std::byte* sixteen) {
    return words(_mm512_maskz_broadcast_i32x4(kAll, _mm_loadu_si128(reinterpret_cast<const __m128i*>(sixteen))));
  }
  WELTER_SIMD static Words gather(const std::byte* base, Words offsets) {
    return words(_mm512_mask_i32gather_epi32(__m512i{}, kAll, raw(offsets), base, 1));
  }
  WELTER_SIMD static Words look_up(Words table, Words index) {
    return words(_mm512_shuffle_epi8(raw(table), raw(index)));
  }
  WELTER_SIMD static Words zip_low_bytes(Words a, Words b) { return words(_mm512_unpacklo_epi8(raw(a), raw(b))); }
  WELTER_SIMD static Words zip_high_bytes(Words a, Words b) { return words(_mm512_unpackhi_epi8(raw(a), raw(b))); }
  WELTER_SIMD static Words zip_low_words(Words a, Words b) {
    return words(_mm512_maskz_unpacklo_epi32(kAll, raw(a), raw(b)));
  }
  WELTER_SIMD static Words zip_high_words(Words a, Words b) {
    return words(_mm512_maskz_unpackhi_epi32(kAll, raw(a), raw(b)));
  }
  WELTER_SIMD static Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
};

}  // namespace

Kernels avx512_kernels() { return {"avx512", ProductKernel<Avx512>::run, DecodeKernel<Avx512>::run}; }

}  // namespace welter::cpu
#endif
