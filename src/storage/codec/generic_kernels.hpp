// The kernels that need no intrinsics, for any vector width. Each instruction set's file compiles its own copy.
#pragma once

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstring>
#include <type_traits>

#include "base/simd/vector.hpp"
#include "storage/codec/delta_kernels.hpp"

namespace welter::codec {

/// `Isa` is a type local to one file, made from one of src/base/simd/. `Rans` has the two rANS loops.
template <class Isa, class Rans>
class GenericKernels {
 public:
  static constexpr Kernels table() {
    return {Isa::kName, Isa::kIsa, checksum,    Rans::encode,  Rans::decode,
            split,      join,      pack_fields, unpack_fields, Delta::table()};
  }

 private:
  using Delta = GenericDeltaKernels<Isa, GenericKernels>;
  friend Delta;

  static constexpr int kVectorBytes = Isa::kVectorBytes;
  template <class T>
  using Vector = typename simd::VectorOf<T, kVectorBytes / sizeof(T)>::Type;

  // These work a whole vector of bytes at a time, and by halves: GCC makes scalar code of other conversions.
  template <class T>
  using Wide = typename simd::VectorOf<T, kVectorBytes>::Type;

  template <class T>
  static void widen(const std::byte* bytes, Vector<T>* vectors) {
    const auto narrow = simd::load_vector<Vector<std::uint8_t>>(bytes);
    using Middle = Wide<std::conditional_t<sizeof(T) == 1, T, std::uint16_t>>;
    const auto wide = __builtin_convertvector(__builtin_convertvector(narrow, Middle), Wide<T>);
    std::memcpy(vectors, &wide, sizeof(wide));
  }
  template <class T>
  static void narrow(const Vector<T>* vectors, std::byte* bytes) {
    Wide<T> wide;
    std::memcpy(&wide, vectors, sizeof(wide));
    using Middle = Wide<std::conditional_t<sizeof(T) == 1, T, std::uint16_t>>;
    simd::store_vector(bytes, __builtin_convertvector(__builtin_convertvector(wide, Middle), Vector<std::uint8_t>));
  }

  // Few processors shift bytes, and a compiler widens them to do it. Shifting pairs, under a mask, takes far less.
  template <class T>
  static Vector<T> up(Vector<T> vector, T bits) {
    if constexpr (sizeof(T) > 1) return vector << bits;
    const auto mask = static_cast<T>(0xff << bits);
    return reinterpret_cast<Vector<T>>(reinterpret_cast<Vector<std::uint16_t>>(vector) << bits) & mask;
  }
  template <class T>
  static Vector<T> down(Vector<T> vector, T bits) {
    if constexpr (sizeof(T) > 1) return vector >> bits;
    const auto mask = static_cast<T>(0xff >> bits);
    return reinterpret_cast<Vector<T>>(reinterpret_cast<Vector<std::uint16_t>>(vector) >> bits) & mask;
  }

  static std::uint64_t checksum(const std::byte* bytes, std::size_t count) { return XXH3_64bits(bytes, count); }

  /// Calls `function` with a value of that width.
  template <class Function>
  static auto with_value_type(std::uint32_t value_bytes, Function function) {
    if (value_bytes == 1) return function(std::uint8_t{});
    if (value_bytes == 2) return function(std::uint16_t{});
    return function(std::uint32_t{});
  }

  /// Calls `function` with `number`, from 1 to kMost, as a constant.
  template <int kMost, class Function>
  static void with_constant(int number, Function function) {
    if constexpr (kMost > 1) {
      if (number < kMost) return with_constant<kMost - 1>(number, function);
    }
    function(std::integral_constant<int, kMost>{});
  }

  // NOLINTBEGIN(modernize-avoid-c-arrays): see kernels.hpp.

  template <class T, int kTailPlanes>
  static void split_as(const Cut cut, const std::byte* values, std::size_t count, std::byte* const* planes) {
    const auto zero_bits = static_cast<T>(cut.zero_bits);
    const auto low_bits = static_cast<T>(cut.tail_bits - 1);
    const auto head_shift = static_cast<T>(cut.head_shift());
    const auto zero_mask = static_cast<T>((1U << zero_bits) - 1);
    const auto low_mask = static_cast<T>((1U << low_bits) - 1);
    constexpr T kSignShift = 8 * sizeof(T) - 1;
    constexpr T kMagnitudeMask = (1U << kSignShift) - 1;
    const Vector<T> escape = {};
    std::byte* outputs[1 + kTailPlanes];
    std::memcpy(outputs, planes, sizeof(outputs));

    for (std::size_t i = 0; i < count; i += kVectorBytes) {
      Vector<T> parts[1 + kTailPlanes][sizeof(T)];
      for (std::size_t part = 0; part < sizeof(T); ++part) {
        const auto value = simd::load_vector<Vector<T>>(values + i * sizeof(T) + part * kVectorBytes);
        const Vector<T> head = down<T>(value & kMagnitudeMask, head_shift);
        const Vector<T> rank = head - static_cast<T>(cut.first_head);
        Vector<T> symbol = rank < T{kMaxHeads} ? rank + T{kFirstHeadSymbol} : escape;
        symbol = head == 0 ? escape + T{kZeroSymbol} : symbol;
        parts[0][part] = (value & zero_mask) == 0 ? symbol : escape;
        Vector<T> tail = (down<T>(value, zero_bits) & low_mask) | up<T>(down<T>(value, kSignShift), low_bits);
        for (int plane = 1; plane <= kTailPlanes; ++plane) {
          parts[plane][part] = tail;
          if constexpr (sizeof(T) > 1) tail >>= 8;
        }
      }
      for (int plane = 0; plane <= kTailPlanes; ++plane) narrow<T>(parts[plane], outputs[plane] + i);
    }
  }

  template <class T, int kTailPlanes>
  static void join_as(const Cut cut, const std::byte* const* planes, std::size_t count, std::byte* values) {
    const auto zero_bits = static_cast<T>(cut.zero_bits);
    const auto low_bits = static_cast<T>(cut.tail_bits - 1);
    const auto head_shift = static_cast<T>(cut.head_shift());
    const auto low_mask = static_cast<T>((1U << low_bits) - 1);
    const auto symbol_to_head = static_cast<T>(cut.first_head - kFirstHeadSymbol);
    constexpr T kSignShift = 8 * sizeof(T) - 1;
    const std::byte* inputs[1 + kTailPlanes];
    std::memcpy(inputs, planes, sizeof(inputs));

    for (std::size_t i = 0; i < count; i += kVectorBytes) {
      Vector<T> parts[1 + kTailPlanes][sizeof(T)];
      for (int plane = 0; plane <= kTailPlanes; ++plane) widen<T>(inputs[plane] + i, parts[plane]);
      for (std::size_t part = 0; part < sizeof(T); ++part) {
        const Vector<T> symbol = parts[0][part];
        const Vector<T> head = symbol == T{kZeroSymbol} ? Vector<T>{} : symbol + symbol_to_head;
        Vector<T> tail = parts[1][part];
        for (int plane = 1; plane < kTailPlanes; ++plane) tail |= parts[1 + plane][part] << 8 * plane;
        simd::store_vector(values + i * sizeof(T) + part * kVectorBytes, up<T>(down<T>(tail, low_bits), kSignShift) |
                                                                             up<T>(head, head_shift) |
                                                                             up<T>(tail & low_mask, zero_bits));
      }
    }
  }

  // Fields move as 64-bit words, under masks that keep each in its byte.
  using Words = Vector<std::uint64_t>;
  static constexpr std::uint64_t in_every_byte(unsigned bits) { return (bits & 0xff) * 0x0101010101010101U; }

  template <int kBits>
  static void pack_as(const std::byte* fields, std::size_t count, std::byte* packed) {
    for (std::size_t group = 0; group < count / kGroupValues; ++group) {
      for (std::size_t column = 0; column < kGroupColumns; column += kVectorBytes) {
        Words rows[kBits + 1] = {};
#pragma GCC unroll 8
        for (int row = 0; row < kGroupRows; ++row) {
          const auto field = simd::load_vector<Words>(fields + (group * kGroupRows + row) * kGroupColumns + column);
          const int to = row * kBits / 8;
          const int shift = row * kBits % 8;
          rows[to] |= field << shift & in_every_byte(0xffU << shift);
          if (shift + kBits > 8) rows[to + 1] |= field >> (8 - shift) & in_every_byte(0xffU >> (8 - shift));
        }
#pragma GCC unroll 8
        for (int row = 0; row < kBits; ++row)
          simd::store_vector(packed + (group * kBits + row) * kGroupColumns + column, rows[row]);
      }
    }
  }

  template <int kBits>
  static void unpack_as(const std::byte* packed, std::size_t count, std::byte* fields) {
    for (std::size_t group = 0; group < count / kGroupValues; ++group) {
      for (std::size_t column = 0; column < kGroupColumns; column += kVectorBytes) {
#pragma GCC unroll 8
        for (int row = 0; row < kGroupRows; ++row) {
          const std::byte* from = packed + (group * kBits + row * kBits / 8) * kGroupColumns + column;
          const int shift = row * kBits % 8;
          Words field = simd::load_vector<Words>(from) >> shift & in_every_byte(0xffU >> shift);
          if (shift + kBits > 8)
            field |= simd::load_vector<Words>(from + kGroupColumns) << (8 - shift) & ~in_every_byte(0xffU >> shift);
          simd::store_vector(fields + (group * kGroupRows + row) * kGroupColumns + column,
                             field & in_every_byte((1U << kBits) - 1));
        }
      }
    }
  }

  // NOLINTEND(modernize-avoid-c-arrays)

  template <class T>
  static constexpr int kMostPlanes = sizeof(T) < kMaxTailPlanes ? sizeof(T) : kMaxTailPlanes;

  static void split(const Cut& cut, const std::byte* values, std::size_t count, std::byte* const* planes) {
    with_value_type(cut.value_bytes, [&]<class T>(T) {
      with_constant<kMostPlanes<T>>(cut.tail_planes(),
                                    [&](auto tail_planes) { split_as<T, tail_planes()>(cut, values, count, planes); });
    });
  }
  static void join(const Cut& cut, const std::byte* const* planes, std::size_t count, std::byte* values) {
    with_value_type(cut.value_bytes, [&]<class T>(T) {
      with_constant<kMostPlanes<T>>(cut.tail_planes(),
                                    [&](auto tail_planes) { join_as<T, tail_planes()>(cut, planes, count, values); });
    });
  }
  static void pack_fields(int bits, const std::byte* fields, std::size_t count, std::byte* packed) {
    with_constant<8>(bits, [&](auto width) { pack_as<width()>(fields, count, packed); });
  }
  static void unpack_fields(int bits, const std::byte* packed, std::size_t count, std::byte* fields) {
    with_constant<8>(bits, [&](auto width) { unpack_as<width()>(packed, count, fields); });
  }
};

}  // namespace welter::codec
