#pragma once

#include <bit>
#include <cstdint>

#include "welter/bf16.hpp"

namespace welter {

inline float to_float(Bf16 value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }

/// Rounds to nearest, ties to even. A NaN stays one.
inline Bf16 to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fc0;
  return static_cast<Bf16>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

}  // namespace welter
