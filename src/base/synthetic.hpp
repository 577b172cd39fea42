// Generated weights, for benchmarks and tests at sizes where no real matrix is at hand.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "welter/bf16.hpp"

#pragma GCC visibility push(default)
namespace welter {

/// - gaussian: normal, with σ = 0.02. The others but noise start from the same scale.
/// - heavy: Student's t with 8 degrees of freedom, under log-normal scales for rows (σ = 0.25) and columns (σ = 0.15).
/// - quiet-rows, quiet-columns: 35% of the rows or columns are 2¹⁰ times smaller.
/// - outliers: 1.5% of the values are 2²⁰ times smaller.
/// - pruned: two values in every four are ±0.
/// - noise: random bits, NaN and infinities among them.
inline constexpr std::array<std::string_view, 7> kWeightKinds = {"gaussian", "heavy",  "quiet-rows", "quiet-columns",
                                                                 "outliers", "pruned", "noise"};

/// A row-major matrix of one kind. The same arguments give the same bits on any number of threads.
std::vector<Bf16> synthetic_weights(std::string_view kind, std::int64_t out_features, std::int64_t in_features,
                                    std::uint64_t seed);

}  // namespace welter
#pragma GCC visibility pop
