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

  static constexpr int kWindowSymbols = 16;
  static Bytes look_up_window(const std::uint8_t* window, Bytes index) {
    return look_up_16(window, bytes(_mm256_adds_epu8(raw(index), _mm256_set1_epi8(0x70))));
  }
  using SymbolEntries = WindowedEntries<Avx2>;
};

}  // namespace

constinit const Kernels kAvx2Kernels = GenericKernels<Avx2, VectorRans<Avx2>>::table();

}  // namespace welter::codec
// NOLINTEND(modernize-avoid-c-arrays)
