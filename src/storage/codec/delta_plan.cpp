#include "storage/codec/delta_plan.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "storage/codec/levels.hpp"
#include "storage/codec/sample.hpp"

namespace welter::codec {
namespace {

constexpr std::size_t kGridSampleValues = 1 << 11;
constexpr std::size_t kClassSampleValues = 1 << 13;
/// The step is chosen so that a value moves by between this many half cells and twice as many, on average. A finer
/// grid would need more symbols than one level has; a coarser one leaves more bits uncoded.
constexpr std::uint64_t kLeastMeanMove = 5;
constexpr std::size_t kClasses = 4;

/// About 8 log2(number), for a number that is not 0.
int eighths_of_octave(std::uint64_t number) {
  const int octave = std::bit_width(number) - 1;
  constexpr std::array<std::uint8_t, 32> kFractions = {0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5,
                                                       5, 5, 5, 5, 6, 6, 6, 6, 7, 7, 7, 7, 7, 8, 8, 8};
  return 8 * octave + kFractions[(number << (63 - octave) >> 58) % 32];
}

/// Chooses the grid's floor from the commonest exponent, and from how far the values with that exponent have moved.
template <class T>
std::uint32_t choose_floor(const Grid& grid, std::span<const T> values, std::span<const T> bases) {
  const Cells<T> cells(grid);
  const auto exponent_of = [&](T value) { return cells.magnitude_of(value) >> grid.mantissa_bits; };
  std::array<std::uint32_t, 256> exponents = {};
  for (const T base : bases) exponents[exponent_of(base)] += cells.magnitude_of(base) != 0 ? 1 : 0;
  const int exponent = static_cast<int>(std::ranges::max_element(exponents) - exponents.begin());

  std::vector<std::uint64_t> moves;
  for (std::size_t at = 0; at < values.size(); ++at) {
    if (std::cmp_not_equal(exponent_of(bases[at]), exponent)) continue;
    const T move = cells.cell_of(values[at]) - cells.cell_of(bases[at]);
    moves.push_back(std::min<T>(move, -move));
  }
  if (moves.empty()) return 0;
  // A value that changed its sign has crossed thousands of floats, and must not dominate the mean.
  const auto middle = moves.begin() + std::ssize(moves) / 2;
  std::ranges::nth_element(moves, middle);
  const std::uint64_t most = 4 * *middle + 4;
  std::uint64_t sum = 0;
  for (const std::uint64_t move : moves) sum += std::min(move, most);
  if (sum == 0) return 0;
  const int octaves = (eighths_of_octave(2 * sum) - eighths_of_octave(kLeastMeanMove * moves.size())) >> 3;
  const int exponent_bits = static_cast<int>(8 * sizeof(T) - 1 - grid.zero_bits - grid.mantissa_bits);
  return std::clamp(exponent + octaves, 0, (1 << exponent_bits) - 1);
}

template <class T>
Grid plan_grid_as(const Kernels& kernels, Bytes all_values, Bytes all_bases, std::uint32_t exponent_bits) {
  std::vector<T> values;
  std::vector<T> bases;
  sample<T>(all_values, kGridSampleValues, [&](T value) { values.push_back(value); });
  sample<T>(all_bases.first(all_values.size()), kGridSampleValues, [&](T base) { bases.push_back(base); });
  const std::size_t count = values.size() / kLanes * kLanes;

  const std::uint32_t mantissa_bits = 8 * sizeof(T) - 1 - exponent_bits;
  const std::uint32_t zero_bits =
      std::countr_zero(std::reduce(values.begin(), values.end(), 1U << mantissa_bits, std::bit_or<std::uint32_t>()));
  const Grid finest = {sizeof(T), zero_bits, mantissa_bits - zero_bits, 0};
  Grid stepped = finest;
  stepped.floor_exponent = choose_floor<T>(finest, values, bases);

  // Where few values have moved, the others should not pay for their places.
  std::vector<std::byte> symbols(count);
  std::vector<std::byte> places(count * sizeof(T) + kMarginBytes);
  const auto cost_of = [&](const Grid& grid) {
    const std::uint64_t place_bits =
        kernels.delta.split(grid, std::as_bytes(std::span(bases)).data(), std::as_bytes(std::span(values)).data(),
                            count, symbols.data(), places.data());
    Counts counts = {};
    for (const std::byte symbol : symbols) ++counts[static_cast<std::uint8_t>(symbol)];
    return place_bits * kCostOfBit + stream_cost(counts, all_values.size() / sizeof(T));
  };
  return cost_of(stepped) < cost_of(finest) ? stepped : finest;
}

std::uint8_t move_of(std::byte symbol) {
  constexpr std::uint8_t kMost = 31;
  const auto number = static_cast<std::uint8_t>(symbol);
  const std::uint8_t move =
      std::max<std::uint8_t>(number, kUnmovedSymbol) - std::min<std::uint8_t>(number, kUnmovedSymbol);
  return std::min(move, kMost);
}

/// The scales of rows or columns with these mean moves, in any unit. Empty if they would cost more than they save.
std::vector<std::uint8_t> scales_of(std::span<const std::uint64_t> means, std::uint64_t line_values) {
  const int middle = eighths_of_octave(std::reduce(means.begin(), means.end()) / means.size() + 1);
  std::vector<std::uint8_t> scales;
  std::uint64_t squares = 0;
  for (const std::uint64_t mean : means) {
    const int scale = std::clamp(eighths_of_octave(mean + 1) - middle, -int{kScales} / 2, int{kScales} / 2 - 1);
    scales.push_back(scale + kScales / 2);
    squares += scale * scale;
  }
  // A table for the wrong scale costs a value about the square of the error over 200, in bits. A scale takes 4.
  if (squares * line_values <= 800 * scales.size()) scales.clear();
  return scales;
}

}  // namespace

Grid plan_grid(const Kernels& kernels, Bytes values, Bytes base, const Contents& contents) {
  if (contents.float_bytes == 1) return plan_grid_as<std::uint8_t>(kernels, values, base, contents.exponent_bits);
  if (contents.float_bytes == 2) return plan_grid_as<std::uint16_t>(kernels, values, base, contents.exponent_bits);
  return plan_grid_as<std::uint32_t>(kernels, values, base, contents.exponent_bits);
}

Scales plan_scales(Bytes symbols, const Contents& contents) {
  constexpr std::size_t kShortestLine = 64;
  constexpr std::size_t kMostSummed = 384;  // Values that tell a line's scale within a step.
  if (contents.row_values < kShortestLine || contents.row_values > kMaxRowValues) return {};
  Scales scales = {contents.row_values, contents.first_value % contents.row_values};
  const bool has_columns = symbols.size() >= kShortestLine * scales.row_values;
  std::vector<std::uint64_t> row_means;
  std::vector<std::uint16_t> column_sums(has_columns ? scales.row_values : 0);
  for (std::size_t at = 0, column = scales.first_column; at < symbols.size(); column = 0) {
    const Bytes row = symbols.subspan(at, std::min(symbols.size() - at, scales.row_values - column));
    const Bytes summed = row.first(std::min(row.size(), kMostSummed));
    std::uint16_t sum = 0;
    for (const std::byte symbol : summed) sum += move_of(symbol);
    row_means.push_back((std::uint64_t{sum} << 10) / summed.size());
    if (has_columns && row_means.size() <= kMostSummed) {
      std::uint16_t* sums = &column_sums[column];
      for (std::size_t i = 0; i < row.size(); ++i) sums[i] += move_of(row[i]);
    }
    at += row.size();
  }
  scales.rows = scales_of(row_means, scales.row_values);
  if (has_columns) {
    scales.columns = scales_of(std::vector<std::uint64_t>(column_sums.begin(), column_sums.end()), row_means.size());
  }
  return scales;
}

std::vector<std::uint8_t> plan_classes(Bytes symbols, Bytes scores) {
  std::vector<std::uint8_t> sampled;
  sample<std::uint8_t>(scores, kClassSampleValues, [&](std::uint8_t score) { sampled.push_back(score); });
  Counts by_score = {};
  for (const std::uint8_t score : sampled) ++by_score[score];

  // Lloyd's method, from classes of one size: each border moves to midway between the means on its two sides.
  std::vector<std::uint8_t> lowest = {0};
  for (std::size_t score = 0, seen = 0; seen += by_score[score], seen < sampled.size(); ++score) {
    if (seen * kClasses >= lowest.size() * sampled.size() && by_score[score] > 0) lowest.push_back(score + 1);
  }
  const auto sixteen_means = [&](std::size_t index) {
    std::uint64_t count = 0;
    std::uint64_t sum = 0;
    for (std::size_t score = lowest[index]; score < (index + 1 < lowest.size() ? lowest[index + 1] : 128); ++score) {
      count += by_score[score];
      sum += by_score[score] * score;
    }
    return count == 0 ? 16 * lowest[index] : 16 * sum / count;
  };
  for (int round = 0; round < 4; ++round) {
    for (std::size_t index = 1; index < lowest.size(); ++index) {
      lowest[index] = (sixteen_means(index - 1) + sixteen_means(index)) / 32 + 1;
    }
  }
  if (lowest.size() == 1 || std::ranges::adjacent_find(lowest, std::greater_equal{}) != lowest.end()) return {0};

  std::array<std::uint8_t, kAlphabet> class_of_score = {};
  for (std::size_t index = 1; index < lowest.size(); ++index) {
    std::fill(class_of_score.begin() + lowest[index], class_of_score.end(), index);
  }
  std::vector<Counts> apart(lowest.size());
  Counts together = {};
  std::size_t at = 0;
  sample<std::uint8_t>(symbols, kClassSampleValues, [&](std::uint8_t symbol) {
    ++apart[class_of_score[sampled[at++]]][symbol];
    ++together[symbol];
  });
  std::uint64_t cost_apart = 0;
  for (const Counts& counts : apart) {
    const std::uint64_t count = std::reduce(counts.begin(), counts.end(), std::uint64_t{0});
    if (count > 0) cost_apart += stream_cost(counts, count * symbols.size() / sampled.size());
  }
  // Classes must save more than a little: they take time, and fit the sample better than they will fit the chunk.
  const std::uint64_t margin = sampled.size() * kCostOfBit / 128;
  return cost_apart + margin < stream_cost(together, symbols.size()) ? lowest : std::vector<std::uint8_t>{0};
}

}  // namespace welter::codec
