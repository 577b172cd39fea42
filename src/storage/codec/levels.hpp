// Turning counts of symbols into rANS levels. Integers only, so that every machine makes the same choices.
#pragma once

#include <array>
#include <cstdint>

#include "storage/codec/kernels.hpp"

namespace welter::codec {

using Counts = std::array<std::uint32_t, kAlphabet>;

/// Costs are fixed-point numbers, with this many units to a bit.
inline constexpr std::uint64_t kCostOfBit = 1 << 16;

/// A level for the commonest symbols. The counts must not all be 0.
Level fit_level(const Counts& counts);

/// What the counted symbols take in a stream of one or more levels, if they are a sample of `population`.
std::uint64_t stream_cost(const Counts& counts, std::uint64_t population, int most_levels = kMaxLevels);

LevelTables spread_level(const Level& level);

}  // namespace welter::codec
