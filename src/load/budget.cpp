#include "load/budget.hpp"

#include <fmt/core.h>
#include <strings.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <string>

#include "base/text.hpp"
#include "weights/schedule/schedule.hpp"
#include "welter/error.hpp"

namespace welter {
namespace {

constexpr double kMostBytes = 0x1p60;
constexpr std::int64_t kMebibyte = 1 << 20;
constexpr std::pair<const char*, double> kUnits[] = {{"", 1},         {"B", 1},       {"kB", 1e3},     {"MB", 1e6},
                                                     {"GB", 1e9},     {"TB", 1e12},   {"KiB", 0x1p10}, {"MiB", 0x1p20},
                                                     {"GiB", 0x1p30}, {"TiB", 0x1p40}};

std::int64_t saving_of(const MatrixSizes& matrix) {
  return std::max<std::int64_t>(matrix.palette_bytes - matrix.huffman_bytes, 0);
}

}  // namespace

std::int64_t parse_bytes(std::string_view text) {
  double count = 0;
  const char* end = text.data() + text.size();
  std::string unit(std::from_chars(text.data(), end, count).ptr, end);
  unit.erase(0, unit.find_first_not_of(' '));
  for (const auto& [name, unit_bytes] : kUnits) {
    const double bytes = count * unit_bytes;
    if (strcasecmp(unit.c_str(), name) == 0 && bytes >= 1 && bytes <= kMostBytes) return std::llround(bytes);
  }
  throw Error(
      fmt::format("{} is not an amount of memory: give a positive number of bytes, or of kB, MB, GB, TB, KiB, "
                  "MiB, GiB or TiB, as in 11GiB",
                  in_quotes(text)));
}

std::int64_t resident_bytes(const DenseView& weights, Layout layout, Unpacked unpacked, const Queue& queue) {
  const MatrixInfo info = measure(weights, layout, queue);
  if (worth_packing(info)) return info.packed_bytes;
  if (unpacked == Unpacked::dense) return measure(weights, Layout::dense, queue).packed_bytes;
  return weights.out_features * weights.in_features * std::int64_t{sizeof(Bf16)};
}

std::int64_t slot_reserve_bytes(std::int64_t weights) {
  // There are two slots, and each holds the decoded matrix.
  constexpr std::int64_t kBytesPerWeight = 2 * sizeof(Bf16);
  return std::min<std::int64_t>(weights, kMostScratchBytes / kBytesPerWeight) * kBytesPerWeight;
}

std::vector<Layout> choose_layouts(std::span<const MatrixSizes> matrices, std::int64_t other_bytes,
                                   std::int64_t budget_bytes) {
  std::int64_t excess = other_bytes - budget_bytes;
  std::int64_t possible = 0;
  for (const MatrixSizes& matrix : matrices) {
    excess += matrix.palette_bytes;
    possible += saving_of(matrix);
  }
  if (excess > possible) {
    const std::int64_t least = budget_bytes + excess - possible;
    throw Error(fmt::format("the model does not fit in {} bytes: the least that would do is {} bytes ({}MiB)",
                            budget_bytes, least, (least + kMebibyte - 1) / kMebibyte));
  }

  // A look-up costs next to nothing in either layout, so those matrices go first.
  std::vector layouts(matrices.size(), Layout::palette);
  for (std::size_t index = 0; index < matrices.size() && excess > 0; ++index) {
    if (matrices[index].is_multiplied || saving_of(matrices[index]) == 0) continue;
    layouts[index] = Layout::huffman;
    excess -= saving_of(matrices[index]);
    possible -= saving_of(matrices[index]);
  }

  // As in Bresenham's algorithm, every prefix of the model saves at least its proportional part of the excess, and
  // barely more.
  std::int64_t passed = 0;
  std::int64_t saved = 0;
  for (std::size_t index = 0; index < matrices.size(); ++index) {
    if (!matrices[index].is_multiplied) continue;
    passed += saving_of(matrices[index]);
    if (__int128{saved} * possible >= __int128{passed} * excess) continue;
    layouts[index] = Layout::huffman;
    saved += saving_of(matrices[index]);
  }
  return layouts;
}

}  // namespace welter
