// The summary of a sweep over token counts: the built-in rule's worst speed-up, and the geometric mean.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "row.hpp"

namespace welter::bench {

/// For one matrix, layout, mode and way of launching, over the counts that were run from `first_tokens` to
/// `last_tokens`.
struct Summary {
  const Case* source = nullptr;
  Layout layout{};
  bool pdl = false;
  Mode mode = Mode::fast;
  std::int64_t first_tokens = 0;
  std::int64_t last_tokens = 0;
  int counts = 0;
  /// The token counts that have no speed-up, because a row failed. If there are any, the figures are left out.
  int failures = 0;
  double worst = 0;
  std::int64_t worst_tokens = 0;
  double geometric_mean = 0;
};

/// Summarises all token counts and then, if they lie in several, each of three bands: up to 64 tokens, up to 256, and
/// beyond. `rows` are the rule's products. The control is cuBLAS on a GPU, and `dense` on the CPU.
std::vector<Summary> summarise(std::span<const Row> rows, bool on_gpu);

}  // namespace welter::bench
