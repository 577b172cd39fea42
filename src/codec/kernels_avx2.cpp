#include <immintrin.h>

#include "codec/generic_kernels.hpp"
#include "codec/vector_rans.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): see kernels.hpp.
namespace welter::codec {
namespace {

/// For each mask of eight lanes, a shuffle that moves those lanes to the top of the eight.
struct Compressions {
  std::uint64_t of_mask[256];
};

constexpr Compressions kCompressions = [] {
  Compressions shuffles = {};
  for (unsigned mask = 0; mask < 256; ++mask) {
    for (std::uint64_t lane = 0; lane < 8; ++lane) {
      if ((mask >> lane & 1) != 0) shuffles.of_mask[mask] = shuffles.of_mask[mask] >> 8 | lane << 56;
    }
  }
  return shuffles;
}();

struct Avx2 {
  static constexpr const char* kName = "avx2";
  static constexpr int kVectorBytes = 32;
  using Bytes [[gnu::vector_size(kVectorBytes)]] = std::uint8_t;
  using Pairs [[gnu::vector_size(kVectorBytes)]] = std::uint16_t;

  template <class Vector>
  static __m256i raw(Vector vector) {
    return reinterpret_cast<__m256i>(vector);
  }
  template <class Vector>
  static Bytes bytes(Vector vector) {
    return reinterpret_cast<Bytes>(vector);
  }
  static __m128i load_half(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

  static Bytes equal(Bytes left, Bytes right) { return bytes(left == right); }
  static Bytes at_least(Bytes left, Bytes right) { return bytes(left >= right); }
  static Bytes select(Bytes mask, Bytes set, Bytes clear) {
    return bytes(_mm256_blendv_epi8(raw(clear), raw(set), raw(mask)));
  }
  static Pairs high_product(Pairs left, Pairs right) {
    return reinterpret_cast<Pairs>(_mm256_mulhi_epu16(raw(left), raw(right)));
  }

  /// A shuffle takes an index's low four bits, and gives 0 where its top bit is set.
  static Bytes look_up_16(const std::uint8_t* table, Bytes index) {
    return bytes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_half(table)), raw(index)));
  }
  static Bytes look_up(const std::uint8_t* table, Bytes index) {
    return look_up_16(table, index + 0x70) | look_up_16(table + 16, index - 16);
  }

  static Bytes entries_of_slots(const LevelTables& tables, Bytes slots) {
    static constexpr std::uint8_t kBitsUpTo[16] = {1, 3, 7, 15, 31, 63, 127, 255};
    static constexpr std::uint8_t kBitCounts[16] = {0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4};
    const Bytes eighth = bytes(reinterpret_cast<Pairs>(slots) >> 3) & 31;
    const Bytes begun = look_up(tables.beginnings, eighth) & look_up_16(kBitsUpTo, slots & 7);
    return look_up(tables.entry_of_eighth, eighth) + look_up_16(kBitCounts, begun & 15) +
           look_up_16(kBitCounts, bytes(reinterpret_cast<Pairs>(begun) >> 4) & 15);
  }

  /// Searches the table 16 symbols at a time, but only where it has entries: in two or three places, as a rule.
  class SymbolEntries {
   public:
    explicit SymbolEntries(const LevelTables& tables) {
      for (int symbol = 0; symbol < kAlphabet; ++symbol) {
        if (tables.entry_of_symbol[symbol] == 0) continue;
        const int first = symbol < kAlphabet - 16 ? symbol : kAlphabet - 16;
        firsts_[count_] = Bytes{} + static_cast<std::uint8_t>(first);
        parts_[count_++] = tables.entry_of_symbol + first;
        symbol = first + 15;
      }
    }
    Bytes operator()(Bytes symbols) const {
      Bytes entries = {};
      for (int part = 0; part < count_; ++part) {
        const __m256i index = _mm256_adds_epu8(raw(symbols - firsts_[part]), _mm256_set1_epi8(0x70));
        entries |= look_up_16(parts_[part], bytes(index));
      }
      return entries;
    }

   private:
    Bytes firsts_[kAlphabet / 16] = {};
    const std::uint8_t* parts_[kAlphabet / 16] = {};
    int count_ = 0;
  };

  static Bytes expand(Bytes mask, Bytes others, const std::byte*& next) {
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

  static void compress(Bytes mask, Bytes lanes, std::byte*& end) {
    const auto chosen = static_cast<unsigned>(_mm256_movemask_epi8(raw(mask)));
    const auto compress_eight = [&](__m128i eight, unsigned eight_chosen) {
      _mm_storeu_si64(end - 8, _mm_shuffle_epi8(eight, _mm_loadu_si64(&kCompressions.of_mask[eight_chosen])));
      end -= __builtin_popcount(eight_chosen);
    };
    const __m128i low = _mm256_castsi256_si128(raw(lanes));
    const __m128i high = _mm256_extracti128_si256(raw(lanes), 1);
    compress_eight(_mm_unpackhi_epi64(high, high), chosen >> 24);
    compress_eight(high, chosen >> 16 & 0xff);
    compress_eight(_mm_unpackhi_epi64(low, low), chosen >> 8 & 0xff);
    compress_eight(low, chosen & 0xff);
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels = GenericKernels<Avx2, VectorRans<Avx2>>::table();

}  // namespace welter::codec
// NOLINTEND(modernize-avoid-c-arrays)
