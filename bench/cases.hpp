// The matrices that a benchmark runs on.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "welter/matrix.hpp"

namespace welter::bench {

struct Shape {
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;

  [[nodiscard]] std::int64_t weights() const { return out_features * in_features; }
  bool operator==(const Shape&) const = default;
};

/// "NxK", or the name of a group: large, small or odd.
std::vector<Shape> parse_shapes(std::string_view text);

/// Schedules are tuned on one set of weights and timed on another, so that luck in tuning is not reported.
enum class Purpose { timing, tuning };

struct Case {
  std::string weights;  ///< A synthetic kind, or where real weights came from.
  bool real = false;
  Shape shape;
  std::function<std::vector<Bf16>(Purpose)> load;
};

Case synthetic_case(const std::string& kind, Shape shape);

}  // namespace welter::bench
