// Matrices that reach every path of the layouts.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>

#include "base/synthetic.hpp"
#include "support/on_device.hpp"

namespace welter::testing {

inline HostMatrix matrix_of(std::string_view kind, std::int64_t out_features, std::int64_t in_features,
                            std::uint64_t seed = 1) {
  return {out_features, in_features, synthetic_weights(kind, out_features, in_features, seed)};
}

/// Gaussian weights with random rectangles of other kinds, so that coded, patched and verbatim strips are neighbours.
inline HostMatrix patchwork(std::int64_t out_features, std::int64_t in_features, std::uint64_t seed) {
  HostMatrix matrix = matrix_of("gaussian", out_features, in_features, seed);
  std::mt19937_64 random(seed);
  const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(random() % end); };
  for (const std::string_view kind : kWeightKinds) {
    const std::int64_t rows = 1 + below(std::min<std::int64_t>(out_features, 24));
    const std::int64_t columns = 1 + below(in_features);
    const std::int64_t corner = below(out_features - rows + 1) * in_features;
    const std::int64_t first_column = below(in_features - columns + 1);
    const std::vector<Bf16> piece = synthetic_weights(kind, rows, columns, random());
    for (std::int64_t row = 0; row < rows; ++row) {
      std::copy_n(piece.begin() + row * columns, columns,
                  matrix.values.begin() + corner + row * in_features + first_column);
    }
  }
  return matrix;
}

/// All 65,536 patterns three times, so that they are coded, verbatim, and patches among Gaussian weights.
inline std::vector<HostMatrix> every_pattern() {
  HostMatrix in_order{256, 256, std::vector<Bf16>(65536)};
  std::iota(in_order.values.begin(), in_order.values.end(), 0);
  HostMatrix shuffled = in_order;
  std::ranges::shuffle(shuffled.values, std::mt19937(1));
  HostMatrix scattered = matrix_of("gaussian", 1024, 1984);
  for (std::size_t index = 0; index < 65536; ++index) scattered.values[index * 31] = shuffled.values[index];
  return {in_order, shuffled, scattered};
}

}  // namespace welter::testing
