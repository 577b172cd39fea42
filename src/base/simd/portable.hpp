// The compiler's own vectors, which become whatever the processor is sure to have.
#pragma once

#include <array>
#include <bit>
#include <utility>

#define WELTER_SIMD
#include "base/simd/vector.hpp"

namespace welter::simd {
namespace {

/// Here and in every wider set, a shuffle of `Words` stays within 16 bytes.
struct Portable : Vectors<16> {
  static constexpr Isa kIsa = Isa::portable;
  static constexpr const char* kName = "portable";
  static constexpr bool kHasGather = false;

  static Bytes bytes(Words words) { return reinterpret_cast<Bytes>(words); }

  template <int First, int... Index>
  static Words zip_bytes(Words a, Words b, std::integer_sequence<int, Index...> /*indices*/) {
#ifdef __clang__
    return reinterpret_cast<Words>(
        __builtin_shufflevector(bytes(a), bytes(b), (Index % 2 * 16 + First + Index / 2)...));
#else
    return reinterpret_cast<Words>(
        __builtin_shuffle(bytes(a), bytes(b), Bytes{(Index % 2 * 16 + First + Index / 2)...}));
#endif
  }

  static Words repeat(const std::byte* sixteen) { return load_vector<Words>(sixteen); }
  static Words look_up(Words table, Words index) {
    const auto entries = std::bit_cast<std::array<std::uint8_t, 16>>(table);
    Words found{};
#pragma GCC unroll 4
    for (int shift = 0; shift < 32; shift += 8) {
      const Words at = index >> shift & 15;
      found |= Words{entries[at[0]], entries[at[1]], entries[at[2]], entries[at[3]]} << shift;
    }
    return found;
  }
  static Words zip_low_bytes(Words a, Words b) { return zip_bytes<0>(a, b, std::make_integer_sequence<int, 16>()); }
  static Words zip_high_bytes(Words a, Words b) { return zip_bytes<8>(a, b, std::make_integer_sequence<int, 16>()); }
  static Words zip_low_words(Words a, Words b) { return Words{a[0], b[0], a[1], b[1]}; }
  static Words zip_high_words(Words a, Words b) { return Words{a[2], b[2], a[3], b[3]}; }
  /// Short of overflow and underflow, a product of two BF16 values is exact in FP32, so this rounds as a fused one
  /// does.
  static Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }
};

}  // namespace
}  // namespace welter::simd
