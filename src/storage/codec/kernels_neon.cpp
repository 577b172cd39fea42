#include "base/simd/neon.hpp"
// The kernels' headers need the instruction set to be included first.
#include "storage/codec/generic_kernels.hpp"
#include "storage/codec/vector_rans.hpp"

namespace welter::codec {
namespace {

struct Neon : simd::Neon {
  static Bytes entries_of_slots(const LevelTables& tables, Bytes slots) {
    const Bytes eighth = slots >> 3;
    // The shift drops the bits of the entries that begin after the slot.
    const Bytes begun = vshlq_u8(look_up_32(tables.beginnings, eighth), vreinterpretq_s8_u8(~slots & 7));
    return look_up_32(tables.entry_of_eighth, eighth) + vcntq_u8(begun);
  }

  static constexpr int kWindowSymbols = 32;
  static Bytes look_up_window(const std::uint8_t* window, Bytes index) { return look_up_32(window, index); }
  using SymbolEntries = WindowedEntries<Neon>;
};

}  // namespace

constinit const Kernels kNeonKernels = GenericKernels<Neon, VectorRans<Neon>>::table();

}  // namespace welter::codec
