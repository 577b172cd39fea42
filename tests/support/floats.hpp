// Bytes that reach every path of the stored codec.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <span>
#include <vector>

#include "base/synthetic.hpp"

namespace welter::testing {

using ByteVector = std::vector<std::byte>;

/// BF16 values.
inline ByteVector weights(std::size_t count, std::uint64_t seed = 1, std::string_view kind = "gaussian") {
  const std::vector<Bf16> values = synthetic_weights(kind, static_cast<std::int64_t>(count / 256 + 1), 256, seed);
  const auto bytes = std::as_bytes(std::span(values).first(count));
  return {bytes.begin(), bytes.end()};
}

inline ByteVector noise(std::size_t bytes, std::uint64_t seed = 1) {
  std::mt19937_64 random(seed);
  ByteVector result(bytes);
  for (std::byte& byte : result) byte = static_cast<std::byte>(random());
  return result;
}

/// Floats of a random character: how far their exponents spread, how many low bits they use, how often they are zero,
/// negative or wild, and whether their low bits are even.
inline ByteVector odd_floats(std::size_t bytes, std::uint32_t value_bytes, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto one_in = [&](std::uint64_t odds) { return odds != 0 && random() % odds == 0; };
  const auto pick = [&](std::initializer_list<std::uint64_t> choices) {
    return choices.begin()[random() % choices.size()];
  };
  const std::uint32_t bits = 8 * value_bytes;
  const std::uint64_t centre = random();
  const std::uint64_t spread_mask = (std::uint64_t{1} << random() % bits) - 1;
  const std::uint64_t kept_mask = ~std::uint64_t{0} << (one_in(2) ? 0 : random() % bits);
  const std::uint64_t zero_odds = pick({0, 0, 1, 2, 500});
  const std::uint64_t wild_odds = pick({0, 20, 1000});
  const std::uint64_t negative_odds = pick({0, 2, 2, 30});
  const bool is_lumpy = one_in(3);
  ByteVector result = noise(bytes, seed);
  for (std::size_t at = 0; at + value_bytes <= bytes; at += value_bytes) {
    std::uint64_t value = centre - (random() & spread_mask) - (random() & spread_mask) * std::countr_zero(random());
    if (is_lumpy) value &= random() | spread_mask << 3;
    value = one_in(zero_odds) ? 0 : value & kept_mask & ((std::uint64_t{1} << (bits - 1)) - 1);
    if (one_in(negative_odds)) value |= std::uint64_t{1} << (bits - 1);
    if (!one_in(wild_odds)) std::memcpy(&result[at], &value, value_bytes);
  }
  return result;
}

/// Gives each BF16 value to `change` as a float, with its index, and rounds the result.
template <class Change>
ByteVector changed(ByteVector values, Change change) {
  for (std::size_t index = 0; index < values.size() / 2; ++index) {
    std::uint16_t bits = 0;
    std::memcpy(&bits, &values[2 * index], 2);
    const auto wide = std::bit_cast<std::uint32_t, float>(change(std::bit_cast<float>(bits * 0x10000U), index));
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    std::memcpy(&values[2 * index], &bits, 2);
  }
  return values;
}

/// BF16 values after training, in which some rows and columns moved further than others.
inline ByteVector tuned(const ByteVector& base, std::uint64_t seed, float spread = 3e-4F, std::size_t row_values = 0) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> move;
  return changed(base, [&](float value, std::size_t index) {
    const std::size_t scale = row_values == 0 ? 1 : (1 + index / row_values % 3) * (1 + index % row_values % 2);
    return value + move(random) * spread * static_cast<float>(scale);
  });
}

/// Values of any width, of which one in `odds` has moved by up to `reach` of the steps that `zero_bits` leaves.
inline ByteVector stepped(ByteVector values, std::uint32_t value_bytes, std::uint64_t odds, std::uint64_t seed = 1,
                          std::uint64_t reach = 1, int zero_bits = 0) {
  std::mt19937_64 random(seed);
  for (std::size_t at = 0; at + value_bytes <= values.size(); at += value_bytes) {
    if (random() % odds != 0) continue;
    std::uint64_t value = 0;
    std::memcpy(&value, &values[at], value_bytes);
    const std::uint64_t distance = (1 + random() % reach) << zero_bits;
    value += random() % 2 == 0 ? distance : -distance;
    std::memcpy(&values[at], &value, value_bytes);
  }
  return values;
}

/// A BF16 matrix that has been through E4M3, with a scale for each block.
inline ByteVector through_fp8(const ByteVector& matrix, std::size_t row_values, std::size_t block_rows,
                              std::size_t block_columns) {
  return changed(matrix, [&](float value, std::size_t index) {
    const std::size_t block = index / row_values / block_rows * 7 + index % row_values / block_columns;
    const float scale = 2e-4F + 1.3e-6F * static_cast<float>(block % 50);
    const float step = std::ldexp(1.0F, std::max(std::ilogb(value / scale), -6) - 3);
    return std::nearbyint(value / scale / step) * step * scale;
  });
}

}  // namespace welter::testing
