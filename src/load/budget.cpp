#include "load/budget.hpp"

#include <fmt/core.h>
#include <strings.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <fstream>
#include <numeric>
#include <string>

#include "base/text.hpp"
#include "load/ring.hpp"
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

std::int64_t least_of(const MatrixSizes& matrix) { return std::min(matrix.palette_bytes, matrix.huffman_bytes); }

[[noreturn]] void refuse_budget(std::int64_t budget_bytes, std::int64_t least) {
  throw Error(fmt::format("the model does not fit in {} bytes: the least that would do is {} bytes ({}MiB)",
                          budget_bytes, least, (least + kMebibyte - 1) / kMebibyte));
}

/// Chooses amounts that add up to `excess`, or else all of them, and calls `choose` with their indices. As in
/// Bresenham's algorithm, every prefix gives at least its proportional part, and barely more. Returns what is left of
/// the excess.
template <class Amount, class Choose>
std::int64_t choose_evenly(std::span<const MatrixSizes> matrices, std::int64_t excess, const Amount& amount_of,
                           const Choose& choose) {
  std::int64_t possible = 0;
  for (const MatrixSizes& matrix : matrices) possible += amount_of(matrix);
  std::int64_t passed = 0;
  std::int64_t chosen = 0;
  for (std::size_t index = 0; index < matrices.size(); ++index) {
    const std::int64_t amount = amount_of(matrices[index]);
    passed += amount;
    if (amount == 0 || __int128{chosen} * possible >= __int128{passed} * excess) continue;
    choose(index);
    chosen += amount;
  }
  return excess - chosen;
}

/// The GPU reads what it needs of an embedding or of experts straight from the host.
bool is_copied(const MatrixSizes& matrix) { return matrix.is_multiplied && !matrix.is_routed; }

/// Half of all copied bytes lie in slots of this size or less. The largest slot, which may be a head's, is no guide.
std::int64_t typical_slot_bytes(std::span<const MatrixSizes> matrices) {
  std::vector<std::int64_t> slots(matrices.size());
  std::ranges::transform(matrices, slots.begin(),
                         [](const MatrixSizes& matrix) { return is_copied(matrix) ? least_of(matrix) : 0; });
  std::ranges::sort(slots);
  std::int64_t typical = 0;
  std::int64_t left = std::reduce(slots.begin(), slots.end());
  for (auto slot = slots.begin(); left > 0; left -= 2 * typical) typical = *slot++;
  return round_up<std::int64_t>(typical, kSlotAlignment);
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
  if (excess > possible) refuse_budget(budget_bytes, budget_bytes + excess - possible);

  // A look-up costs next to nothing in either layout, so those matrices go first.
  std::vector layouts(matrices.size(), Layout::palette);
  for (std::size_t index = 0; index < matrices.size() && excess > 0; ++index) {
    if (matrices[index].is_multiplied || saving_of(matrices[index]) == 0) continue;
    layouts[index] = Layout::huffman;
    excess -= saving_of(matrices[index]);
  }
  choose_evenly(
      matrices, excess, [](const MatrixSizes& matrix) { return matrix.is_multiplied ? saving_of(matrix) : 0; },
      [&](std::size_t index) { layouts[index] = Layout::huffman; });
  return layouts;
}

std::int64_t copying_ring_bytes(std::span<const MatrixSizes> matrices) {
  // Slots of unequal sizes leave gaps, and a ring of under four typical ones then often makes the side stream wait.
  constexpr std::int64_t kUsualMostBytes = 384 * kMebibyte;
  const std::int64_t typical = typical_slot_bytes(matrices);
  return std::min(4 * typical, std::max(kUsualMostBytes, 2 * typical));
}

std::int64_t host_room_bytes() {
  constexpr std::int64_t kSpareBytes = 2048 * kMebibyte;
  auto room = static_cast<std::int64_t>(kMostBytes);
  std::ifstream memory("/proc/meminfo");
  for (std::string word; memory >> word;) {
    if (std::int64_t kibibytes = 0; word == "MemAvailable:" && memory >> kibibytes) room = kibibytes * 1024;
  }
  if (std::int64_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) room = std::min(room, limit);
  return std::max<std::int64_t>(room - kSpareBytes, 0);
}

Offloading choose_streamed(std::span<const MatrixSizes> matrices, std::int64_t other_bytes, std::int64_t budget_bytes) {
  if (other_bytes > budget_bytes) refuse_budget(budget_bytes, other_bytes);
  Offloading result;
  std::int64_t excess = other_bytes - budget_bytes;
  const std::int64_t room = budget_bytes - other_bytes;
  const std::int64_t copying_bytes = std::min(copying_ring_bytes(matrices), room);
  const auto reserve_ring = [&] {
    result.ring_bytes = copying_bytes;
    excess += result.ring_bytes;
  };
  for (const MatrixSizes& matrix : matrices) {
    result.is_streamed.push_back(matrix.is_streamed);
    if (!matrix.is_streamed) excess += least_of(matrix);
    if (matrix.is_streamed && is_copied(matrix) && result.ring_bytes == 0) reserve_ring();
  }

  const auto stream = [&](const auto& is_candidate) {
    excess = choose_evenly(
        matrices, excess,
        [&](const MatrixSizes& matrix) { return !matrix.is_streamed && is_candidate(matrix) ? least_of(matrix) : 0; },
        [&](std::size_t index) { result.is_streamed[index] = true; });
  };
  stream([](const MatrixSizes& matrix) { return !matrix.is_multiplied; });
  stream([](const MatrixSizes& matrix) { return matrix.is_multiplied && matrix.is_routed; });
  if (excess > 0 && result.ring_bytes == 0) reserve_ring();
  // A matrix that takes over half of the ring leaves the bus idle while it is read, so those go last.
  for (const bool is_large : {false, true}) {
    stream([&](const MatrixSizes& matrix) {
      return is_copied(matrix) && (2 * least_of(matrix) > copying_bytes) == is_large;
    });
  }
  return result;
}

}  // namespace welter
