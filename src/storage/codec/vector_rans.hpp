// The rANS loops with a lane in each byte of a vector. States are held as three vectors, one for each of their bytes,
// and sums are done by long multiplication and long division in base 256.
#pragma once

#include <cstring>

#include "storage/codec/kernels.hpp"

namespace welter::codec {

/// `SymbolEntries` for processors whose shuffles are narrower than the table. It searches a window of symbols at a
/// time, but only where the table has entries: usually in two or three places. `Isa::look_up_window` gives 0 for an
/// index outside its `Isa::kWindowSymbols`.
template <class Isa>
class WindowedEntries {
 public:
  using Bytes = typename Isa::Bytes;

  explicit WindowedEntries(const LevelTables& tables) {
    for (int symbol = 0; symbol < kAlphabet; ++symbol) {
      if (tables.entry_of_symbol[symbol] == 0) continue;
      const int first = symbol < kAlphabet - kWidth ? symbol : kAlphabet - kWidth;
      firsts_[count_] = Bytes{} + static_cast<std::uint8_t>(first);
      windows_[count_++] = tables.entry_of_symbol + first;
      symbol = first + kWidth - 1;
    }
  }
  Bytes operator()(Bytes symbols) const {
    Bytes entries = {};
    for (int at = 0; at < count_; ++at) entries |= Isa::look_up_window(windows_[at], symbols - firsts_[at]);
    return entries;
  }

 private:
  static constexpr int kWidth = Isa::kWindowSymbols;

  Bytes firsts_[kAlphabet / kWidth] = {};                 // NOLINT(modernize-avoid-c-arrays)
  const std::uint8_t* windows_[kAlphabet / kWidth] = {};  // NOLINT(modernize-avoid-c-arrays)
  int count_ = 0;
};

/// `Isa` is a type local to one file. It has the vector types Bytes and Pairs, and these operations:
///   equal, at_least, select   comparisons, and choosing by their masks
///   look_up_32                in a table of kLevelEntries
///   entries_of_slots, SymbolEntries   the two look-ups in tables of 256
///   expand, compress          reading and writing only the masked lanes, side by side in memory
///   high_product              the high halves of 16-bit products
template <class Isa>
class VectorRans {
 public:
  static void encode(const LevelTables& level, States& stored_states, const std::byte* symbols, std::size_t count,
                     Cursors<std::byte>& cursors) {
    // These are local copies, so that the compiler knows that no store to a byte can change them.
    const LevelTables tables = level;
    const typename Isa::SymbolEntries entries_of(tables);
    Registers states;
    std::memcpy(&states, &stored_states, sizeof(States));
    auto [refills, list] = cursors;
    for (std::size_t row = count / kLanes; row-- > 0;) {
#pragma GCC unroll 4
      for (std::size_t done = 1; done <= kVectors; ++done) {
        const std::size_t part = kVectors - done;
        Bytes symbol;
        std::memcpy(&symbol, symbols + row * kLanes + part * sizeof(Bytes), sizeof(Bytes));
        const Bytes entry = entries_of(symbol);
        Isa::compress(Isa::equal(entry, Bytes{}), symbol, list);
        push(tables, entry, states.low[part], states.middle[part], states.high[part], refills);
      }
    }
    std::memcpy(&stored_states, &states, sizeof(States));
    cursors = {refills, list};
  }

  static void decode(const LevelTables& level, States& stored_states, Cursors<const std::byte>& cursors,
                     std::size_t count, std::byte* symbols) {
    const LevelTables tables = level;
    Registers states;
    std::memcpy(&states, &stored_states, sizeof(States));
    auto [refills, list] = cursors;
    for (std::size_t row = 0; row < count / kLanes; ++row) {
      Bytes entries[kVectors];  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 4
      for (std::size_t part = 0; part < kVectors; ++part) {
        entries[part] = Isa::entries_of_slots(tables, states.low[part]);
      }
#pragma GCC unroll 4
      for (std::size_t part = 0; part < kVectors; ++part) {
        const Bytes entry = entries[part];
        pop(tables, entry, states.low[part], states.middle[part], states.high[part], refills);
        const Bytes symbol = Isa::expand(Isa::equal(entry, Bytes{}), Isa::look_up_32(tables.symbols, entry), list);
        std::memcpy(symbols + row * kLanes + part * sizeof(Bytes), &symbol, sizeof(Bytes));
      }
    }
    std::memcpy(&stored_states, &states, sizeof(States));
    cursors = {refills, list};
  }

 private:
  using Bytes = typename Isa::Bytes;
  using Pairs = typename Isa::Pairs;
  static constexpr std::size_t kVectors = kLanes / sizeof(Bytes);

  struct Registers {
    Bytes low[kVectors], middle[kVectors], high[kVectors];  // NOLINT(modernize-avoid-c-arrays)
  };

  /// 16 bits for each lane: the even lanes in one vector and the odd in another, which takes no shuffles.
  struct Wide {
    Pairs even, odd;

    explicit Wide(Bytes lanes)
        : even(reinterpret_cast<Pairs>(lanes) & 0xff), odd(reinterpret_cast<Pairs>(lanes) >> 8) {}
    Wide(Pairs even_lanes, Pairs odd_lanes) : even(even_lanes), odd(odd_lanes) {}
    Wide operator+(Wide other) const { return {even + other.even, odd + other.odd}; }
    Wide operator*(Wide other) const { return {even * other.even, odd * other.odd}; }
    [[nodiscard]] Wide carry() const { return {even >> 8, odd >> 8}; }
    [[nodiscard]] Wide shifted_up() const { return {even << 8, odd << 8}; }
    [[nodiscard]] Bytes low() const { return reinterpret_cast<Bytes>((even & 0xff) | odd << 8); }
    [[nodiscard]] Bytes high() const { return reinterpret_cast<Bytes>(even >> 8 | (odd & 0xff00)); }
  };

  /// Returns the quotient, and leaves the remainder. The reciprocal is rounded down, so the guess may be one short.
  [[gnu::always_inline]] static Pairs divide(Pairs& number, Pairs divisor, Pairs reciprocal) {
    const Pairs guess = Isa::high_product(number, reciprocal);
    const Pairs left = number - guess * divisor;
    const Pairs less = left - divisor;  // Negative unless the guess was short.
    number = less < left ? less : left;
    return guess + (~less >> 15);
  }
  [[gnu::always_inline]] static Bytes divide(Wide& number, Wide divisor, Wide reciprocal) {
    return Wide(divide(number.even, divisor.even, reciprocal.even), divide(number.odd, divisor.odd, reciprocal.odd))
        .low();
  }

  [[gnu::always_inline]] static void push(const LevelTables& tables, Bytes entry, Bytes& low, Bytes& middle,
                                          Bytes& high, std::byte*& refills) {
    const Bytes frequency = Isa::look_up_32(tables.frequencies, entry);
    const auto spills = Isa::at_least(high, frequency);
    Isa::compress(spills, low, refills);
    low = Isa::select(spills, middle, low);
    middle = Isa::select(spills, high, middle);
    high = Isa::select(spills, Bytes{}, high);

    const Wide reciprocal = Wide(Isa::look_up_32(tables.reciprocals[1], entry)).shifted_up() +
                            Wide(Isa::look_up_32(tables.reciprocals[0], entry));
    Wide number = Wide(high).shifted_up() + Wide(middle);
    high = divide(number, Wide(frequency), reciprocal);
    number = number.shifted_up() + Wide(low);
    middle = divide(number, Wide(frequency), reciprocal);
    low = number.low() + Isa::look_up_32(tables.first_slots, entry);
  }

  [[gnu::always_inline]] static void pop(const LevelTables& tables, Bytes entry, Bytes& low, Bytes& middle, Bytes& high,
                                         const std::byte*& refills) {
    const Wide frequency(Isa::look_up_32(tables.frequencies, entry));
    const Wide bottom = frequency * Wide(middle) + Wide(low - Isa::look_up_32(tables.first_slots, entry));
    const Wide top = frequency * Wide(high) + bottom.carry();
    const auto is_low = Isa::equal(top.high(), Bytes{});
    high = Isa::select(is_low, top.low(), top.high());
    middle = Isa::select(is_low, bottom.low(), top.low());
    low = Isa::expand(is_low, bottom.low(), refills);
  }
};

}  // namespace welter::codec
