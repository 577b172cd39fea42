#include "base/simd/avx512.hpp"
// The kernels' headers need the instruction set to be included first.
#include "storage/codec/generic_kernels.hpp"
#include "storage/codec/vector_rans.hpp"

namespace welter::codec {
namespace {

struct Avx512 : simd::Avx512Vbmi2 {
  static Bytes entries_of_slots(const LevelTables& tables, Bytes slots) {
    return look_up_256(tables.entry_of_slot, slots);
  }
  struct SymbolEntries {
    explicit SymbolEntries(const LevelTables& tables) : table(tables.entry_of_symbol) {}
    Bytes operator()(Bytes symbols) const { return look_up_256(table, symbols); }
    const std::uint8_t* table;
  };
};

}  // namespace

constinit const Kernels kAvx512Kernels = GenericKernels<Avx512, VectorRans<Avx512>>::table();

}  // namespace welter::codec
