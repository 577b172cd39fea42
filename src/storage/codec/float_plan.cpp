#include "storage/codec/float_plan.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "storage/codec/sample.hpp"

namespace welter::codec {
namespace {

// A table fitted to this many values loses under 0.001 bits a value to one fitted to all of them.
constexpr std::size_t kTableSampleValues = 1 << 15;
// This many values are enough to tell random bits from compressible ones.
constexpr std::size_t kProbeSampleValues = 1 << 12;
/// The exponent and three mantissa bits of BF16 and F32. Lower bits are nearly uniform.
constexpr std::uint32_t kFinestHeadBits = 11;
constexpr std::uint32_t kCoarsestHeadBits = 4;
constexpr std::uint64_t kStatesBits = std::uint64_t{8} * kStateBytes * kLanes;

/// The low bits to leave out, as in floats that were widened. A few values that use them are cheaper as escapes.
template <class T>
std::uint32_t choose_zero_bits(Bytes values) {
  constexpr std::uint32_t kMost = 8 * sizeof(T) - 1 - kCoarsestHeadBits;
  constexpr std::int64_t kEscapeBits = 8 * sizeof(T) + 16;
  std::array<std::int64_t, kMost + 1> by_trailing_zeros = {};
  const auto sampled = static_cast<std::int64_t>(sample<T>(values, kProbeSampleValues, [&](std::uint32_t value) {
    ++by_trailing_zeros[std::countr_zero(value | 1U << kMost)];
  }));
  std::uint32_t best = 0;
  std::int64_t best_saving = 0;
  std::int64_t saving = 0;
  for (std::uint32_t bits = 1; bits <= kMost; ++bits) {
    saving += sampled - by_trailing_zeros[bits - 1] * kEscapeBits;
    if (saving > best_saving) {
      best = bits;
      best_saving = saving;
    }
  }
  return best;
}

/// Puts the heads that have symbols around the median one, reaching further down, where floats have their long tail.
std::uint32_t choose_first_head(std::span<const std::uint32_t> heads) {
  constexpr std::int64_t kBelowMedian = 160;
  std::int64_t below = std::reduce(heads.begin() + 1, heads.end(), std::int64_t{0}) / 2;
  std::int64_t median = 1;
  while (heads[median] < below) below -= heads[median++];
  return std::max<std::int64_t>(std::min(median - kBelowMedian, std::ssize(heads) - kMaxHeads), 1);
}

template <class T>
FloatPlan plan_as(Bytes values) {
  constexpr std::uint32_t kMagnitudeBits = 8 * sizeof(T) - 1;
  constexpr std::uint32_t kHeadBits = std::min(kFinestHeadBits, kMagnitudeBits);
  constexpr std::uint32_t kFinestShift = kMagnitudeBits - kHeadBits;
  const std::uint32_t zero_bits = choose_zero_bits<T>(values);

  std::array<std::uint32_t, 1 << kHeadBits> finest = {};
  const auto head_of = [](std::uint32_t value) { return value >> kFinestShift & ((1U << kHeadBits) - 1); };
  const std::uint32_t zero_mask = (1U << zero_bits) - 1;
  const std::uint64_t sampled = sample<T>(values, kTableSampleValues, [&](std::uint32_t value) {
    finest[head_of(value)] += (value & zero_mask) == 0 ? 1 : 0;
  });

  // A shorter head makes the tail longer but the table smaller and more exact. Try each until that stops paying.
  FloatPlan best;
  std::uint64_t best_cost = std::numeric_limits<std::uint64_t>::max();
  std::span<std::uint32_t> heads = finest;
  for (std::uint32_t shift = kFinestShift; shift + kCoarsestHeadBits <= kMagnitudeBits; ++shift) {
    if (shift > kFinestShift) {
      for (std::size_t head = 0; head < heads.size() / 2; ++head) heads[head] = heads[2 * head] + heads[2 * head + 1];
      heads = heads.first(heads.size() / 2);
    }
    if (shift < zero_bits) continue;
    const std::uint32_t tail_bits = shift - zero_bits + 1;
    if (tail_bits > 8 * kMaxTailPlanes) break;

    FloatPlan plan = {{sizeof(T), zero_bits, tail_bits, choose_first_head(heads)}};
    plan.counts[kZeroSymbol] = heads[0];
    std::copy_n(&heads[plan.cut.first_head], std::min<std::size_t>(heads.size() - plan.cut.first_head, kMaxHeads),
                &plan.counts[kFirstHeadSymbol]);
    plan.counts[kEscapeSymbol] = sampled - std::reduce(plan.counts.begin(), plan.counts.end());

    const std::uint64_t cost = stream_cost(plan.counts, values.size() / sizeof(T)) +
                               kCostOfBit * (sampled * tail_bits + plan.counts[kEscapeSymbol] * 8 * sizeof(T));
    if (cost >= best_cost) break;
    best_cost = cost;
    best = plan;
  }
  return best;
}

}  // namespace

FloatPlan plan_floats(Bytes values, std::uint32_t value_bytes) {
  if (value_bytes == 1) return plan_as<std::uint8_t>(values);
  return value_bytes == 2 ? plan_as<std::uint16_t>(values) : plan_as<std::uint32_t>(values);
}

Counts sample_symbols(Bytes symbols, std::size_t stream_symbols) {
  // If nearly all symbols are equal, each increment of a single table would wait for the one before.
  std::array<Counts, 4> parts = {};
  std::size_t turn = 0;
  const std::size_t wanted = std::max(2 * kTableSampleValues * symbols.size() / stream_symbols, kProbeSampleValues);
  sample<std::uint8_t>(symbols, wanted, [&](std::uint32_t symbol) { ++parts[turn++ % parts.size()][symbol]; });
  Counts counts = {turn == 0 ? 1U : 0U};
  for (const Counts& part : parts) std::ranges::transform(part, counts, counts.begin(), std::plus{});
  return counts;
}

std::optional<Counts> plan_tail_plane(Bytes fields, int bits) {
  Counts counts = {};
  for (const std::size_t wanted : {kProbeSampleValues, kTableSampleValues}) {
    counts = {};
    const std::uint64_t sampled = sample<std::uint8_t>(fields, wanted, [&](std::uint32_t field) { ++counts[field]; });
    const std::uint64_t overhead = kStatesBits * kCostOfBit * sampled / fields.size();
    // Even random data appears to save up to a twentieth of a bit in a sample, hence the margin.
    const std::uint64_t margin = sampled * kCostOfBit / 10;
    if (stream_cost(counts, fields.size()) + overhead + margin >= sampled * bits * kCostOfBit) return std::nullopt;
  }
  return counts;
}

}  // namespace welter::codec
