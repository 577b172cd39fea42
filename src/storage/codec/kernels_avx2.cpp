#include "base/simd/avx2.hpp"
// The kernels' headers need the instruction set to be included first.
#include "storage/codec/generic_kernels.hpp"
#include "storage/codec/vector_rans.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): see kernels.hpp.
namespace welter::codec {
namespace {

struct Avx2 : simd::Avx2 {
  static Bytes entries_of_slots(const LevelTables& tables, Bytes slots) {
    static constexpr std::uint8_t kBitsUpTo[16] = {1, 3, 7, 15, 31, 63, 127, 255};
    static constexpr std::uint8_t kBitCounts[16] = {0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4};
    const Bytes eighth = bytes(reinterpret_cast<Pairs>(slots) >> 3) & 31;
    const Bytes begun = look_up_32(tables.beginnings, eighth) & look_up_16(kBitsUpTo, slots & 7);
    return look_up_32(tables.entry_of_eighth, eighth) + look_up_16(kBitCounts, begun & 15) +
           look_up_16(kBitCounts, bytes(reinterpret_cast<Pairs>(begun) >> 4) & 15);
  }

  /// Searches the table 16 symbols at a time, but only where it has entries: usually in two or three places.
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
};

}  // namespace

constinit const Kernels kAvx2Kernels = GenericKernels<Avx2, VectorRans<Avx2>>::table();

}  // namespace welter::codec
// NOLINTEND(modernize-avoid-c-arrays)
