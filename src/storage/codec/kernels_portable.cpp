#include <array>

#include "base/simd/portable.hpp"
// The kernels' headers need the instruction set to be included first.
#include "storage/codec/generic_kernels.hpp"

namespace welter::codec {
namespace {

/// Whether a lane moves a byte cannot be predicted, so both loops always access one, and keep it without a branch.
class ScalarRans {
 public:
  static void encode(const LevelTables& tables, States& stored_states, const std::byte* symbols, std::size_t count,
                     Cursors<std::byte>& cursors) {
    Numbers states = numbers_of(stored_states);
    auto [refills, list] = cursors;
    for (std::size_t i = count; i-- > 0;) {
      const std::uint32_t entry = tables.entry_of_symbol[static_cast<std::uint8_t>(symbols[i])];
      list[-1] = symbols[i];
      list -= entry == 0 ? 1 : 0;
      const std::uint32_t frequency = tables.frequencies[entry];
      std::uint32_t state = states[i % kLanes];
      const std::uint32_t spills = state / kLowestState >= frequency ? 1 : 0;
      refills[-1] = static_cast<std::byte>(state);
      refills -= spills;
      state >>= 8 * spills;
      states[i % kLanes] = state / frequency * kSlots + state % frequency + tables.first_slots[entry];
    }
    store(states, stored_states);
    cursors = {refills, list};
  }

  static void decode(const LevelTables& tables, States& stored_states, Cursors<const std::byte>& cursors,
                     std::size_t count, std::byte* symbols) {
    Numbers states = numbers_of(stored_states);
    auto [refills, list] = cursors;
    for (std::size_t i = 0; i < count; ++i) {
      std::uint32_t state = states[i % kLanes];
      const std::uint32_t entry = tables.entry_of_slot[state % kSlots];
      state = pop_entry(state, tables.frequencies[entry], tables.first_slots[entry]);
      const std::uint32_t is_low = state < kLowestState ? 1 : 0;
      states[i % kLanes] = state << 8 * is_low | is_low * static_cast<std::uint8_t>(*refills);
      refills += is_low;
      symbols[i] = entry == 0 ? *list++ : std::byte{tables.symbols[entry]};
    }
    store(states, stored_states);
    cursors = {refills, list};
  }

 private:
  using Numbers = std::array<std::uint32_t, kLanes>;

  static Numbers numbers_of(const States& states) {
    Numbers numbers = {};
    for (int byte = 0; byte < kStateBytes; ++byte) {
      for (int lane = 0; lane < kLanes; ++lane) numbers[lane] |= states.bytes[byte][lane] << 8 * byte;
    }
    return numbers;
  }
  static void store(const Numbers& numbers, States& states) {
    for (int byte = 0; byte < kStateBytes; ++byte) {
      for (int lane = 0; lane < kLanes; ++lane) states.bytes[byte][lane] = numbers[lane] >> 8 * byte;
    }
  }
};

}  // namespace

constinit const Kernels kPortableKernels = GenericKernels<simd::Portable, ScalarRans>::table();

}  // namespace welter::codec
