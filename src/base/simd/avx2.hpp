// AVX2, with FMA and BMI2.
#pragma once

#include <immintrin.h>

#define WELTER_SIMD __attribute__((target("avx2,fma,bmi,bmi2,popcnt")))
#include "base/simd/compressions.hpp"
#include "base/simd/vector.hpp"

namespace welter::simd {
namespace {

struct Avx2 : Vectors<32> {
  static constexpr Isa kIsa = Isa::avx2;
  static constexpr const char* kName = "avx2";
  static constexpr bool kHasGather = true;

  template <class Vector>
  WELTER_SIMD static __m256i raw(Vector vector) {
    return reinterpret_cast<__m256i>(vector);
  }
  template <class Vector>
  WELTER_SIMD static Bytes bytes(Vector vector) {
    return reinterpret_cast<Bytes>(vector);
  }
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

  WELTER_SIMD static __m128i load_half(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

  WELTER_SIMD static Bytes equal(Bytes left, Bytes right) { return bytes(left == right); }
  WELTER_SIMD static Bytes at_least(Bytes left, Bytes right) { return bytes(left >= right); }
  WELTER_SIMD static Bytes select(Bytes mask, Bytes set, Bytes clear) {
    return bytes(_mm256_blendv_epi8(raw(clear), raw(set), raw(mask)));
  }
  WELTER_SIMD static Pairs high_product(Pairs left, Pairs right) {
    return reinterpret_cast<Pairs>(_mm256_mulhi_epu16(raw(left), raw(right)));
  }

  /// A shuffle takes an index's low four bits, and gives 0 where its top bit is set.
  WELTER_SIMD static Bytes look_up_16(const std::uint8_t* table, Bytes index) {
    return bytes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_half(table)), raw(index)));
  }
  WELTER_SIMD static Bytes look_up_32(const std::uint8_t* table, Bytes index) {
    return look_up_16(table, index + 0x70) | look_up_16(table + 16, index - 16);
  }

  WELTER_SIMD static Bytes expand(Bytes mask, Bytes others, const std::byte*& next) {
    // In each half, a running sum of the masks (which are -1) is the complement of a masked lane's rank.
    static constexpr std::uint8_t kLowSumToHigh[16] = {128, 128, 128, 128, 128, 128, 128, 128, 7, 7, 7, 7, 7, 7, 7, 7};
    Bytes sum = mask + bytes(_mm256_slli_epi64(raw(mask), 8));
    sum += bytes(_mm256_slli_epi64(raw(sum), 16));
    sum += bytes(_mm256_slli_epi64(raw(sum), 32));
    sum += bytes(_mm256_shuffle_epi8(raw(sum), _mm256_broadcastsi128_si256(load_half(kLowSumToHigh))));
    const auto lanes = static_cast<unsigned>(_mm256_movemask_epi8(raw(mask)));
    const __m256i source = _mm256_setr_m128i(load_half(next), load_half(next + __builtin_popcount(lanes & 0xffff)));
    next += __builtin_popcount(lanes);
    return select(mask, bytes(_mm256_shuffle_epi8(source, raw(~sum))), others);
  }

  WELTER_SIMD static void compress_eight(__m128i eight, unsigned chosen, std::byte*& end) {
    _mm_storeu_si64(end - 8, _mm_shuffle_epi8(eight, _mm_loadu_si64(&kCompressions.of_mask[chosen])));
    end -= __builtin_popcount(chosen);
  }
  WELTER_SIMD static void compress(Bytes mask, Bytes lanes, std::byte*& end) {
    const auto chosen = static_cast<unsigned>(_mm256_movemask_epi8(raw(mask)));
    const __m128i low = _mm256_castsi256_si128(raw(lanes));
    const __m128i high = _mm256_extracti128_si256(raw(lanes), 1);
    compress_eight(_mm_unpackhi_epi64(high, high), chosen >> 24, end);
    compress_eight(high, chosen >> 16 & 0xff, end);
    compress_eight(_mm_unpackhi_epi64(low, low), chosen >> 8 & 0xff, end);
    compress_eight(low, chosen & 0xff, end);
  }
};

}  // namespace
}  // namespace welter::simd
