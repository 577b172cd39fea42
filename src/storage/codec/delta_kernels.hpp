// The inner loops of difference chunks, for any vector width. Each instruction set's file compiles its own copy.
#pragma once

#ifdef __BMI2__
#include <immintrin.h>
#endif

#include "base/simd/vector.hpp"
#include "storage/codec/kernels.hpp"

namespace welter::codec {

/// `Generic` is the `GenericKernels` of `Isa`.
template <class Isa, class Generic>
class GenericDeltaKernels {
 public:
  static constexpr DeltaKernels table() { return {split, join, score, take_class, place_class}; }

 private:
  static constexpr std::size_t kVectorBytes = Isa::kVectorBytes;
  static constexpr bool kMovesLanes = Isa::kIsa != simd::Isa::portable;
  /// Vector and scalar loops take turns on this many values, so that neither waits for the other's stores.
  static constexpr std::size_t kTurnValues = 1024;
  template <class T>
  using Vector = typename Generic::template Vector<T>;

  // Places are packed into their bit string, and unpacked, 64 bits of lanes at a time if the processor can, or singly.
#ifdef __BMI2__
  template <class T>
  using Field = std::uint64_t;
  static std::uint64_t extract(std::uint64_t lanes, std::uint64_t mask) { return _pext_u64(lanes, mask); }
  static std::uint64_t deposit(std::uint64_t bits, std::uint64_t mask) { return _pdep_u64(bits, mask); }
  static unsigned bits_in(std::uint64_t mask) { return __builtin_popcountll(mask); }
#else
  template <class T>
  using Field = T;
  static std::uint64_t extract(std::uint64_t lane, std::uint64_t /*mask*/) { return lane; }
  static std::uint64_t deposit(std::uint64_t bits, std::uint64_t mask) { return bits & mask; }
  static unsigned bits_in(std::uint64_t mask) { return __builtin_ctzll(~mask); }
#endif

  struct BitWriter {
    static constexpr unsigned kMostBits = 56;

    std::byte* bytes;
    std::uint64_t bit_offset = 0;
    std::uint64_t last_byte = 0;

    void append(std::uint64_t bits, unsigned count) {
      const unsigned used = bit_offset % 8;
      const std::uint64_t word = last_byte | bits << used;
      simd::store_vector(bytes + bit_offset / 8, word);
      last_byte = word >> ((used + count) & ~7U);
      bit_offset += count;
    }
  };

  /// Places are usually short, so those of several words are written at once.
  template <class T>
  static void append_places(const void* fields, const void* masks, std::size_t bytes, BitWriter& writer) {
    constexpr std::size_t kWordsAtOnce = 4;
    const auto word_of = [](const void* list, std::size_t index) -> std::uint64_t {
      return simd::load_vector<Field<T>>(static_cast<const std::byte*>(list) + index * sizeof(Field<T>));
    };
    BitWriter out = writer;
    for (std::size_t first = 0; first < bytes / sizeof(Field<T>); first += kWordsAtOnce) {
      std::uint64_t bits = 0;
      unsigned count = 0;
#pragma GCC unroll 4
      for (std::size_t index = first; index < first + kWordsAtOnce; ++index) {
        bits |= extract(word_of(fields, index), word_of(masks, index)) << count % 64;
        count += bits_in(word_of(masks, index));
      }
      if (count <= BitWriter::kMostBits) [[likely]] {
        out.append(bits, count);
        continue;
      }
      for (std::size_t index = first; index < first + kWordsAtOnce; ++index) {
        bits = extract(word_of(fields, index), word_of(masks, index));
        count = bits_in(word_of(masks, index));
        out.append(bits & 0xffffffff, count < 32 ? count : 32);
        out.append(bits >> 32, count < 32 ? 0 : count - 32);
      }
    }
    writer = out;
  }

  template <class V>
  static bool is_zero(V vector) {
    const auto words = reinterpret_cast<Vector<std::uint64_t>>(vector);
    std::uint64_t any = 0;
    for (std::size_t word = 0; word < sizeof(V) / sizeof(any); ++word) any |= words[word];
    return any == 0;
  }

  // NOLINTBEGIN(modernize-avoid-c-arrays): see kernels.hpp.

  template <class T>
  static std::uint64_t split_as(const Grid& grid, const std::byte* bases, const std::byte* values, std::size_t count,
                                std::byte* symbols, std::byte* places) {
    using V = Vector<T>;
    const Cells<T, V> cells(grid);
    const auto zero_mask = static_cast<T>((1U << grid.zero_bits) - 1);
    BitWriter out = {places};
    for (std::size_t turn = 0; turn < count; turn += kTurnValues) {
      const std::size_t turn_values = count - turn < kTurnValues ? count - turn : kTurnValues;
      V fields[kTurnValues * sizeof(T) / kVectorBytes];
      V masks[kTurnValues * sizeof(T) / kVectorBytes];
      V all_masks = {};
      for (std::size_t i = 0; i < turn_values; i += kVectorBytes) {
        V moves[sizeof(T)];
        for (std::size_t part = 0; part < sizeof(T); ++part) {
          const std::size_t index = i * sizeof(T) / kVectorBytes + part;
          const std::size_t at = turn * sizeof(T) + index * kVectorBytes;
          const V value = simd::load_vector<V>(values + at);
          const V cell = cells.cell_of(value);
          const auto [first, mask] = cells.span_around(value);
          const V place = cells.magnitude_of(value) - first;
          const V move = cell - cells.cell_of(simd::load_vector<V>(bases + at)) + T{kUnmovedSymbol};
          moves[part] = ((place & ~mask) | (value & zero_mask) | (move & static_cast<T>(~0xffU))) == 0 ? move : V{};
          fields[index] = moves[part] == T{kEscapeSymbol} ? value : place;
          all_masks |= masks[index] = moves[part] == T{kEscapeSymbol} ? ~V{} : mask;
        }
        Generic::template narrow<T>(moves, symbols + turn + i);
      }
      if (!is_zero(all_masks)) append_places<T>(fields, masks, turn_values * sizeof(T), out);
    }
    return out.bit_offset;
  }

  template <class T>
  static std::uint64_t join_as(const Grid& grid, const std::byte* bases, const std::byte* symbols, std::size_t count,
                               const std::byte* places, std::uint64_t bit_offset, std::byte* values) {
    using V = Vector<T>;
    const Cells<T, V> cells(grid);
    const auto zero_bits = static_cast<T>(grid.zero_bits);
    for (std::size_t turn = 0; turn < count; turn += kTurnValues) {
      const std::size_t turn_values = count - turn < kTurnValues ? count - turn : kTurnValues;
      V firsts[kTurnValues * sizeof(T) / kVectorBytes];
      V fields[kTurnValues * sizeof(T) / kVectorBytes];
      V all_masks = {};
      for (std::size_t i = 0; i < turn_values; i += kVectorBytes) {
        V moves[sizeof(T)];
        Generic::template widen<T>(symbols + turn + i, moves);
        for (std::size_t part = 0; part < sizeof(T); ++part) {
          const std::size_t index = i * sizeof(T) / kVectorBytes + part;
          const V base = simd::load_vector<V>(bases + turn * sizeof(T) + index * kVectorBytes);
          const V cell = cells.cell_of(base) + moves[part] - T{kUnmovedSymbol};
          const auto [first, mask] = cells.span_of(cell);
          firsts[index] = moves[part] == T{kEscapeSymbol} ? V{} : cells.value_of(cell, first);
          all_masks |= fields[index] = moves[part] == T{kEscapeSymbol} ? ~V{} : mask << zero_bits;
        }
      }
      const std::size_t field_bytes = is_zero(all_masks) ? 0 : turn_values * sizeof(T);
#pragma GCC unroll 4
      for (std::size_t at = 0; at < field_bytes; at += sizeof(Field<T>)) {
        std::byte* field = reinterpret_cast<std::byte*>(fields) + at;
        std::uint64_t mask = simd::load_vector<Field<T>>(field);
        const std::byte* next = places + bit_offset / 8;
        std::uint64_t bits = simd::load_vector<std::uint64_t>(next) >> bit_offset % 8;
        if constexpr (sizeof(Field<T>) == sizeof(bits)) {
          if (bits_in(mask) > 57) [[unlikely]]
            bits |= simd::load_vector<std::uint64_t>(next + 1) << (8 - bit_offset % 8);
          bit_offset += bits_in(mask);
        } else {
          const unsigned shift = mask % 2 == 0 ? zero_bits : 0;
          bits <<= shift;
          bit_offset += bits_in(mask >> shift);
        }
        simd::store_vector(field, static_cast<Field<T>>(deposit(bits, mask)));
      }
      for (std::size_t index = 0; index < turn_values * sizeof(T) / kVectorBytes; ++index) {
        simd::store_vector(values + turn * sizeof(T) + index * kVectorBytes, firsts[index] + fields[index]);
      }
    }
    return bit_offset;
  }

  template <class T>
  static void score_as(const Grid& grid, const std::byte* bases, std::size_t count, std::byte* scores) {
    const Cells<T, Vector<T>> cells(grid);
    for (std::size_t i = 0; i < count; i += kVectorBytes) {
      Vector<T> parts[sizeof(T)];
      for (std::size_t part = 0; part < sizeof(T); ++part) {
        parts[part] = cells.score_of(simd::load_vector<Vector<T>>(bases + i * sizeof(T) + part * kVectorBytes));
      }
      Generic::template narrow<T>(parts, scores + i);
    }
  }

  // NOLINTEND(modernize-avoid-c-arrays)

  static std::uint64_t split(const Grid& grid, const std::byte* bases, const std::byte* values, std::size_t count,
                             std::byte* symbols, std::byte* places) {
    return Generic::with_value_type(
        grid.value_bytes, [&]<class T>(T) { return split_as<T>(grid, bases, values, count, symbols, places); });
  }
  static std::uint64_t join(const Grid& grid, const std::byte* bases, const std::byte* symbols, std::size_t count,
                            const std::byte* places, std::uint64_t bit_offset, std::byte* values) {
    return Generic::with_value_type(grid.value_bytes, [&]<class T>(T) {
      return join_as<T>(grid, bases, symbols, count, places, bit_offset, values);
    });
  }
  static void score(const Grid& grid, const std::byte* bases, std::size_t count, std::byte* scores) {
    Generic::with_value_type(grid.value_bytes, [&]<class T>(T) { score_as<T>(grid, bases, count, scores); });
  }

  static auto within(ScoreRange range, const std::byte* scores) {
    const auto reach = static_cast<std::uint8_t>(range.highest - range.lowest);
    if constexpr (kMovesLanes) {
      using Bytes = typename Isa::Bytes;
      return Isa::at_least(Bytes{} + reach, simd::load_vector<Bytes>(scores) - range.lowest);
    } else {
      return static_cast<std::uint8_t>(simd::load_vector<std::uint8_t>(scores) - range.lowest) <= reach;
    }
  }

  static std::byte* take_class(ScoreRange range, const std::byte* scores, const std::byte* symbols, std::size_t count,
                               std::byte* end) {
    while (count > 0) {
      count -= kMovesLanes ? kVectorBytes : 1;
      if constexpr (kMovesLanes) {
        Isa::compress(within(range, scores + count), simd::load_vector<typename Isa::Bytes>(symbols + count), end);
      } else {
        end[-1] = symbols[count];
        end -= within(range, scores + count) ? 1 : 0;
      }
    }
    return end;
  }

  static const std::byte* place_class(ScoreRange range, const std::byte* scores, const std::byte* next,
                                      std::size_t count, std::byte* symbols) {
    for (std::size_t i = 0; i < count; i += kMovesLanes ? kVectorBytes : 1) {
      const auto is_member = within(range, scores + i);
      if constexpr (kMovesLanes) {
        const auto others = simd::load_vector<typename Isa::Bytes>(symbols + i);
        simd::store_vector(symbols + i, Isa::expand(is_member, others, next));
      } else {
        symbols[i] ^= (symbols[i] ^ *next) & static_cast<std::byte>(-static_cast<int>(is_member));
        next += is_member ? 1 : 0;
      }
    }
    return next;
  }
};

}  // namespace welter::codec
