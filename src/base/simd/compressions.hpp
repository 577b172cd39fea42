// The table with which processors that cannot compress bytes shuffle them instead.
#pragma once

#include <cstdint>

namespace welter::simd {
namespace {

/// For each mask of eight lanes, a shuffle that moves those lanes to the top of the eight.
struct Compressions {
  std::uint64_t of_mask[256];
};

inline constexpr Compressions kCompressions = [] {
  Compressions shuffles = {};
  for (unsigned mask = 0; mask < 256; ++mask) {
    for (std::uint64_t lane = 0; lane < 8; ++lane) {
      if ((mask >> lane & 1) != 0) shuffles.of_mask[mask] = shuffles.of_mask[mask] >> 8 | lane << 56;
    }
  }
  return shuffles;
}();

}  // namespace
}  // namespace welter::simd
