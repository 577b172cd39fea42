// AVX-512 with bytes and words, and a second set for processors that also permute and compress bytes.
#pragma once

// GCC 12 warns of the undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define WELTER_SIMD __attribute__((target("avx512f,avx512bw,avx512vl,fma,bmi,bmi2,popcnt")))
#define WELTER_SIMD_VBMI2 \
  __attribute__((target("avx512f,avx512bw,avx512vl,avx512vbmi,avx512vbmi2,fma,bmi,bmi2,popcnt")))
#include "base/simd/vector.hpp"

namespace welter::simd {
namespace {

struct Avx512 : Vectors<64> {
  static constexpr Isa kIsa = Isa::avx512;
  static constexpr const char* kName = "avx512";
  static constexpr bool kHasGather = true;
  /// The unmasked forms of some intrinsics draw false warnings from GCC 12.
  static constexpr __mmask16 kAll = 0xffff;

  template <class Vector>
  WELTER_SIMD static __m512i raw(Vector vector) {
    return reinterpret_cast<__m512i>(vector);
  }
  template <class Vector>
  WELTER_SIMD static Bytes bytes(Vector vector) {
    return reinterpret_cast<Bytes>(vector);
  }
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

  WELTER_SIMD static __mmask64 equal(Bytes left, Bytes right) { return _mm512_cmpeq_epu8_mask(raw(left), raw(right)); }
  WELTER_SIMD static __mmask64 at_least(Bytes left, Bytes right) {
    return _mm512_cmpge_epu8_mask(raw(left), raw(right));
  }
  WELTER_SIMD static Bytes select(__mmask64 mask, Bytes set, Bytes clear) {
    return bytes(_mm512_mask_blend_epi8(mask, raw(clear), raw(set)));
  }
  WELTER_SIMD static Pairs high_product(Pairs left, Pairs right) {
    return reinterpret_cast<Pairs>(_mm512_mulhi_epu16(raw(left), raw(right)));
  }
};

struct Avx512Vbmi2 : Avx512 {
  static constexpr Isa kIsa = Isa::avx512_vbmi2;

  WELTER_SIMD_VBMI2 static Bytes look_up_32(const std::uint8_t* table, Bytes index) {
    return bytes(_mm512_permutexvar_epi8(raw(index), _mm512_zextsi256_si512(_mm256_loadu_epi8(table))));
  }
  WELTER_SIMD_VBMI2 static Bytes look_up_128(const std::uint8_t* table, Bytes index) {
    return bytes(_mm512_permutex2var_epi8(_mm512_loadu_si512(table), raw(index), _mm512_loadu_si512(table + 64)));
  }
  WELTER_SIMD_VBMI2 static Bytes look_up_256(const std::uint8_t* table, Bytes index) {
    return select(_mm512_movepi8_mask(raw(index)), look_up_128(table + 128, index), look_up_128(table, index));
  }

  // Both work on registers: their forms with a memory operand are microcoded on Zen 4.
  WELTER_SIMD_VBMI2 static Bytes expand(__mmask64 mask, Bytes others, const std::byte*& next) {
    __m512i source = _mm512_loadu_si512(next);
    asm("" : "+v"(source));
    next += __builtin_popcountll(mask);
    return bytes(_mm512_mask_expand_epi8(raw(others), mask, source));
  }
  WELTER_SIMD_VBMI2 static void compress(__mmask64 mask, Bytes lanes, std::byte*& end) {
    const int count = __builtin_popcountll(mask);
    end -= count;
    _mm512_mask_storeu_epi8(end, _bzhi_u64(~0ULL, count), _mm512_mask_compress_epi8(raw(lanes), mask, raw(lanes)));
  }
};

}  // namespace
}  // namespace welter::simd
