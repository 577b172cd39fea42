// GCC 12 warns of the undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "codec/generic_kernels.hpp"
#include "codec/vector_rans.hpp"

namespace welter::codec {
namespace {

struct Avx512 {
  static constexpr const char* kName = "avx512";
  static constexpr int kVectorBytes = 64;
  using Bytes [[gnu::vector_size(kVectorBytes)]] = std::uint8_t;
  using Pairs [[gnu::vector_size(kVectorBytes)]] = std::uint16_t;

  template <class Vector>
  static __m512i raw(Vector vector) {
    return reinterpret_cast<__m512i>(vector);
  }
  static Bytes bytes(__m512i vector) { return reinterpret_cast<Bytes>(vector); }

  static __mmask64 equal(Bytes left, Bytes right) { return _mm512_cmpeq_epu8_mask(raw(left), raw(right)); }
  static __mmask64 at_least(Bytes left, Bytes right) { return _mm512_cmpge_epu8_mask(raw(left), raw(right)); }
  static Bytes select(__mmask64 mask, Bytes set, Bytes clear) {
    return bytes(_mm512_mask_blend_epi8(mask, raw(clear), raw(set)));
  }
  static Pairs high_product(Pairs left, Pairs right) {
    return reinterpret_cast<Pairs>(_mm512_mulhi_epu16(raw(left), raw(right)));
  }

  static Bytes look_up(const std::uint8_t* table, Bytes index) {
    return bytes(_mm512_permutexvar_epi8(raw(index), _mm512_zextsi256_si512(_mm256_loadu_epi8(table))));
  }
  static Bytes look_up_256(const std::uint8_t* table, Bytes index) {
    const auto in_half = [&](const std::uint8_t* half) {
      return bytes(_mm512_permutex2var_epi8(_mm512_loadu_si512(half), raw(index), _mm512_loadu_si512(half + 64)));
    };
    return select(_mm512_movepi8_mask(raw(index)), in_half(table + 128), in_half(table));
  }
  static Bytes entries_of_slots(const LevelTables& tables, Bytes slots) {
    return look_up_256(tables.entry_of_slot, slots);
  }
  struct SymbolEntries {
    explicit SymbolEntries(const LevelTables& tables) : table(tables.entry_of_symbol) {}
    Bytes operator()(Bytes symbols) const { return look_up_256(table, symbols); }
    const std::uint8_t* table;
  };

  // Both work on registers: their forms with a memory operand are microcoded on Zen 4.
  static Bytes expand(__mmask64 mask, Bytes others, const std::byte*& next) {
    __m512i source = _mm512_loadu_si512(next);
    asm("" : "+v"(source));
    next += __builtin_popcountll(mask);
    return bytes(_mm512_mask_expand_epi8(raw(others), mask, source));
  }
  static void compress(__mmask64 mask, Bytes lanes, std::byte*& end) {
    const int count = __builtin_popcountll(mask);
    end -= count;
    _mm512_mask_storeu_epi8(end, _bzhi_u64(~0ULL, count), _mm512_mask_compress_epi8(raw(lanes), mask, raw(lanes)));
  }
};

}  // namespace

constinit const Kernels kAvx512Kernels = GenericKernels<Avx512, VectorRans<Avx512>>::table();

}  // namespace welter::codec
