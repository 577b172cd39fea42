#include "summary.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

namespace welter::bench {
namespace {

/// Where the bands end. Memory bounds a product in the first, and arithmetic in the last.
constexpr std::array<std::int64_t, 3> kBandEnds = {64, 256, INT64_MAX};

using Sweep = std::map<std::int64_t, const Row*>;

/// A schedule that cannot use PDL is also what a caller with PDL gets, so it belongs to both sweeps.
Sweep sweep_of(std::span<const Row> rows, const Summary& key) {
  Sweep sweep;
  for (const Row& row : rows) {
    if (row.source != key.source || row.matrix->layout != key.layout || row.mode != key.mode) continue;
    if (row.pdl() == key.pdl) sweep[row.tokens] = &row;
    if (!row.pdl()) sweep.emplace(row.tokens, &row);
  }
  return sweep;
}

Summary fold(Summary summary, Sweep::const_iterator first, Sweep::const_iterator end, bool on_gpu) {
  summary.first_tokens = first->first;
  summary.last_tokens = std::prev(end)->first;
  summary.worst = HUGE_VAL;
  double logarithms = 0;
  for (; first != end; ++first) {
    const Row& row = *first->second;
    const std::optional<double> control = on_gpu ? row.library_microseconds : row.dense_microseconds;
    ++summary.counts;
    if (!control || !row.is_timed()) {
      ++summary.failures;
      continue;
    }
    const double speedup = *control / row.microseconds();
    logarithms += std::log(speedup);
    if (speedup < summary.worst) std::tie(summary.worst, summary.worst_tokens) = std::pair(speedup, row.tokens);
  }
  summary.geometric_mean = std::exp(logarithms / summary.counts);
  return summary;
}

}  // namespace

std::vector<Summary> summarise(std::span<const Row> rows, bool on_gpu) {
  std::vector<Summary> keys;
  for (const Row& row : rows) {
    const auto is_its_own = [&](const Summary& key) {
      return key.source == row.source && key.layout == row.matrix->layout && key.pdl == row.pdl() &&
             key.mode == row.mode;
    };
    if (!on_gpu && row.matrix->layout == Layout::dense) continue;
    if (std::ranges::none_of(keys, is_its_own)) keys.push_back({row.source, row.matrix->layout, row.pdl(), row.mode});
  }
  std::vector<Summary> summaries;
  for (const Summary& key : keys) {
    const Sweep sweep = sweep_of(rows, key);
    if (sweep.size() < 2) continue;
    summaries.push_back(fold(key, sweep.begin(), sweep.end(), on_gpu));
    auto first = sweep.begin();
    for (const std::int64_t last_tokens : kBandEnds) {
      const auto end = sweep.upper_bound(last_tokens);
      const bool is_all = first == sweep.begin() && end == sweep.end();
      if (first != end && !is_all) summaries.push_back(fold(key, first, end, on_gpu));
      first = end;
    }
  }
  return summaries;
}

}  // namespace welter::bench
