// Bytes that reach every path of the stored codec.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>
#include <span>
#include <vector>

#include "welter/synthetic.hpp"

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

}  // namespace welter::testing
