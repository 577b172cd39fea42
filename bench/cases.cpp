#include "cases.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "base/synthetic.hpp"
#include "welter/error.hpp"

namespace welter::bench {
namespace {

constexpr std::int64_t kMostWeights = std::int64_t{1} << 32;

/// Returns 0 for anything but a whole number in range.
std::int64_t parse_side(std::string_view text) {
  std::int64_t side = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), side).ptr;
  return end == text.data() + text.size() && side > 0 && side <= kMaxFeatures ? side : 0;
}

}  // namespace

std::vector<Shape> parse_shapes(std::string_view text) {
  if (text == "large") return {{14336, 4096}, {4096, 14336}, {28672, 4096}, {17408, 5120}};
  if (text == "small") return {{4096, 4096}, {6144, 4096}, {1024, 4096}};
  if (text == "odd") return {{576, 1536}, {8192, 7392}, {50257, 768}, {1000, 1001}, {1, 1}};
  const std::size_t cross = text.find_first_of("xX");
  const Shape shape = cross == std::string_view::npos
                          ? Shape{}
                          : Shape{parse_side(text.substr(0, cross)), parse_side(text.substr(cross + 1))};
  if (shape.weights() == 0 || shape.weights() > kMostWeights) {
    throw Error(fmt::format("{:?} is not large, small, odd or NxK (sides from 1 to {}, at most {} weights)", text,
                            kMaxFeatures, kMostWeights));
  }
  return {shape};
}

Case synthetic_case(const std::string& kind, Shape shape) {
  return {kind, false, shape, [kind, shape](Purpose purpose) {
            return synthetic_weights(kind, shape.out_features, shape.in_features, purpose == Purpose::timing ? 1 : 2);
          }};
}

}  // namespace welter::bench
