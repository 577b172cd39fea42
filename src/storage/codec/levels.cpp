#include "storage/codec/levels.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>

namespace welter::codec {
namespace {

using EntryCounts = std::array<std::int64_t, kLevelEntries>;

/// The cost of an entry of each frequency: log2(kSlots / frequency), found a bit at a time by squaring.
constexpr std::array<std::uint32_t, kSlots> kEntryCosts = [] {
  constexpr int kPoint = 30;
  std::array<std::uint32_t, kSlots> costs = {};
  for (std::uint32_t frequency = 1; frequency < kSlots; ++frequency) {
    std::uint64_t log = std::bit_width(frequency) - 1;
    std::uint64_t mantissa = std::uint64_t{frequency} << (kPoint - log);
    for (std::uint64_t unit = 1; unit < kCostOfBit; unit *= 2) {
      mantissa = mantissa * mantissa >> kPoint;
      const std::uint64_t bit = mantissa >> (kPoint + 1);
      mantissa >>= bit;
      log = 2 * log + bit;
    }
    costs[frequency] = std::countr_zero(kSlots) * kCostOfBit - log;
  }
  return costs;
}();

/// A symbol that goes through another level takes that much more time, which is worth about this much space.
constexpr std::uint64_t kDeferralCost = kCostOfBit / 32;

std::uint64_t total_of(const Counts& counts) { return std::reduce(counts.begin(), counts.end(), std::uint64_t{0}); }

/// Adds a slot where it saves most (`change` is 1), or takes one where it is missed least (-1).
void move_slot(const EntryCounts& counts, int change, std::span<int> frequencies) {
  // A slot's worth to an entry is close to its count over the mean of its frequency before and after.
  const auto middle = [&](std::size_t entry) { return 2 * frequencies[entry] + change; };
  std::size_t best = frequencies.size();
  for (std::size_t entry = 0; entry < frequencies.size(); ++entry) {
    if (frequencies[entry] + change == 0) continue;
    if (best == frequencies.size() || change * (counts[entry] * middle(best) - counts[best] * middle(entry)) > 0) {
      best = entry;
    }
  }
  frequencies[best] += change;
}

}  // namespace

Level fit_level(const Counts& counts) {
  const auto total = static_cast<std::int64_t>(total_of(counts));
  // A symbol earns an entry if it would fill three quarters of a slot. The commonest one always does.
  std::array<std::uint64_t, kAlphabet> ranking = {};
  std::size_t candidates = 0;
  for (std::size_t symbol = 0; symbol < kAlphabet; ++symbol) {
    const std::int64_t count = counts[symbol];
    if (4 * count * kSlots >= 3 * total) ranking[candidates++] = count * kAlphabet + symbol;
  }
  std::ranges::sort(std::span(ranking).first(candidates), std::greater{});
  const std::size_t entries = std::min<std::size_t>(1 + candidates, kLevelEntries);

  Level level;
  EntryCounts entry_counts = {total};
  for (std::size_t entry = 1; entry < entries; ++entry) {
    level.symbols[entry] = ranking[entry - 1] % kAlphabet;
    entry_counts[entry] = counts[level.symbols[entry]];
    entry_counts[0] -= entry_counts[entry];
  }
  std::array<int, kLevelEntries> frequencies = {};
  int spare = kSlots;
  for (std::size_t entry = 0; entry < entries; ++entry) {
    frequencies[entry] = std::max(static_cast<int>((entry_counts[entry] * kSlots + total / 2) / total), 1);
    spare -= frequencies[entry];
  }
  while (spare != 0) {
    const int change = spare > 0 ? 1 : -1;
    move_slot(entry_counts, change, std::span(frequencies).first(entries));
    spare -= change;
  }
  std::ranges::copy(frequencies, level.frequencies);
  return level;
}

std::uint64_t stream_cost(const Counts& counts, std::uint64_t population, int most_levels) {
  const std::uint64_t total = total_of(counts);
  const Level level = fit_level(counts);
  Counts deferred = counts;
  std::uint64_t cost = 0;
  std::uint64_t table_bytes = sizeof(level.list_size) + 1;
  for (int entry = 1; entry < kLevelEntries && level.frequencies[entry] != 0; ++entry) {
    cost += std::uint64_t{counts[level.symbols[entry]]} * kEntryCosts[level.frequencies[entry]];
    deferred[level.symbols[entry]] = 0;
    table_bytes += 2;
  }
  const std::uint64_t listed = total_of(deferred);
  cost +=
      listed * (kEntryCosts[level.frequencies[0]] + kDeferralCost) + 8 * kCostOfBit * table_bytes * total / population;
  const std::uint64_t as_bytes = 8 * kCostOfBit * listed;
  const std::uint64_t list_size = population * listed / total;
  if (most_levels == 1 || list_size < kLanes) return cost + as_bytes;
  return cost + std::min(as_bytes, stream_cost(deferred, list_size, most_levels - 1));
}

LevelTables spread_level(const Level& level) {
  LevelTables tables = {};
  unsigned slot = 0;
  for (int entry = 0; slot < kSlots; slot += level.frequencies[entry++]) {
    const unsigned frequency = level.frequencies[entry];
    std::fill_n(tables.entry_of_slot + slot, frequency, entry);
    tables.entry_of_symbol[level.symbols[entry]] = entry;
    tables.symbols[entry] = level.symbols[entry];
    tables.frequencies[entry] = frequency;
    tables.first_slots[entry] = slot;
    tables.reciprocals[0][entry] = 0xffff / frequency % 256;
    tables.reciprocals[1][entry] = 0xffff / frequency / 256;
    if (slot % 8 != 0) tables.beginnings[slot / 8] |= 1U << slot % 8;
  }
  for (std::size_t eighth = 0; eighth < kSlots / 8; ++eighth) {
    tables.entry_of_eighth[eighth] = tables.entry_of_slot[8 * eighth];
  }
  return tables;
}

}  // namespace welter::codec
