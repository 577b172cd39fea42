#include "base/synthetic.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <span>

#include "base/bf16.hpp"
#include "welter/error.hpp"

namespace welter {
namespace {

using Random = std::mt19937_64;

constexpr float kSigma = 0.02F;

Random random_stream(std::uint64_t seed, std::int64_t index) {
  return Random(seed * 0x9e3779b97f4a7c15 + static_cast<std::uint64_t>(index));
}

float quiet_scale(Random& random) { return std::bernoulli_distribution(0.35)(random) ? 0x1p-10F : 1.0F; }

float log_normal_scale(Random& random, float sigma) { return std::lognormal_distribution<float>(0, sigma)(random); }

std::vector<float> column_scales(std::string_view kind, std::int64_t in_features, Random random) {
  std::vector<float> scales(in_features, 1.0F);
  if (kind == "heavy") std::ranges::generate(scales, [&] { return log_normal_scale(random, 0.15F); });
  if (kind == "quiet-columns") std::ranges::generate(scales, [&] { return quiet_scale(random); });
  return scales;
}

void prune_two_of_four(std::span<Bf16> row, Random& random) {
  for (std::size_t group = 0; group < row.size(); group += 4) {
    const std::size_t first = random() % 4;
    const std::size_t second = (first + 1 + random() % 3) % 4;
    for (const std::size_t column : {group + first, group + second}) {
      if (column < row.size()) row[column] &= 0x8000;
    }
  }
}

void fill_row(std::string_view kind, std::span<const float> scales, std::span<Bf16> row, Random random) {
  const auto fill = [&](auto draw) {
    std::ranges::transform(scales, row.begin(), [&](float scale) { return to_bf16(kSigma * scale * draw()); });
  };
  std::normal_distribution<float> normal;
  if (kind == "noise") {
    std::ranges::generate(row, [&] { return static_cast<Bf16>(random()); });
  } else if (kind == "heavy") {
    std::student_t_distribution<float> student(8);
    fill([&, scale = log_normal_scale(random, 0.25F)] { return scale * student(random); });
  } else if (kind == "outliers") {
    std::bernoulli_distribution is_outlier(0.015);
    fill([&] {
      const float scale = is_outlier(random) ? 0x1p-20F : 1.0F;
      return scale * normal(random);
    });
  } else {
    fill([&, scale = kind == "quiet-rows" ? quiet_scale(random) : 1.0F] { return scale * normal(random); });
    if (kind == "pruned") prune_two_of_four(row, random);
  }
}

}  // namespace

std::vector<Bf16> synthetic_weights(std::string_view kind, std::int64_t out_features, std::int64_t in_features,
                                    std::uint64_t seed) {
  if (std::ranges::find(kWeightKinds, kind) == kWeightKinds.end()) {
    throw Error(fmt::format("unknown kind of weights {:?}; the kinds are {}", kind, fmt::join(kWeightKinds, ", ")));
  }
  const std::vector<float> scales = column_scales(kind, in_features, random_stream(seed, -1));
  std::vector<Bf16> weights(out_features * in_features);
#pragma omp parallel for schedule(static)
  for (std::int64_t row = 0; row < out_features; ++row) {
    fill_row(kind, scales, std::span(weights).subspan(row * in_features, in_features), random_stream(seed, row));
  }
  return weights;
}

}  // namespace welter
