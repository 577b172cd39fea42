// The codecs that version 2 of the format adds, and the search for floats in bytes of no known type.
#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <set>

#include "storage/codec/chunk.hpp"
#include "storage/codec/dispatch.hpp"
#include "support/warp_decoder.hpp"

namespace welter::codec {
namespace {

using testing::ByteVector;
using testing::stepped;
using testing::tuned;
using testing::weights;

constexpr Contents kBf16 = {2, 8};
constexpr std::size_t kChunkValues = kChunkBytes / 2;

/// Every instruction set must write the same chunk, and every decoder must give the original back, over its base.
ByteVector checked_differences(const ByteVector& original, const ByteVector& base, const Contents& contents) {
  ByteVector first;
  for (const Kernels* kernels : supported_kernels()) {
    SCOPED_TRACE(kernels->name);
    ByteVector chunk;
    encode_differences(*kernels, original, base, contents, chunk);
    if (first.empty()) first = chunk;
    EXPECT_TRUE(chunk == first);
    ByteVector decoded = base;
    decode_differences(*kernels, first, decoded, decoded);
    EXPECT_TRUE(decoded == original);
  }
  EXPECT_TRUE(testing::apply_as_warps(first, base) == original);
  return first;
}

struct Choice {
  Codec codec;
  double bits;  ///< For each two bytes.
};

Choice checked_choice(const ByteVector& original, const Contents& contents, const ByteVector& base = {}) {
  const Chunk chunk = encode_chunk(original, contents, base);
  ByteVector decoded(original.size());
  decode_chunk(chunk, decoded, base);
  EXPECT_TRUE(decoded == original);
  return {chunk.codec, 16.0 * static_cast<double>(chunk.stored.size()) / static_cast<double>(original.size())};
}

TEST(Differences, OfEveryCharacterRoundTripAndReachEveryPartOfTheFormat) {
  std::map<std::string, std::set<std::uint32_t>> seen;
  for (std::uint32_t seed = 0; seed < 240; ++seed) {
    SCOPED_TRACE(seed);
    const std::uint32_t width = seed % 4 == 3 ? 2 : 1U << seed % 4;
    const std::size_t bytes = (kLanes + seed * seed * 7 % 40'009) * width + seed % 5;
    const std::uint32_t row_values = seed % 7 * 50;
    const std::uint32_t exponent_bits = seed % 4 == 3 || width == 4 ? 8 : width == 2 ? 5 : 4 + seed / 4 % 2;
    const ByteVector base = seed % 4 == 3 ? weights(bytes / 2, seed) : testing::odd_floats(bytes, width, seed);
    const ByteVector original = seed % 4 == 3 ? tuned(base, seed, 1e-4F * static_cast<float>(seed % 9), row_values)
                                              : stepped(base, width, 1 + seed % 3, seed, 1U << seed % 13,
                                                        static_cast<int>(seed % 11 * width / 2));
    const ByteVector chunk = checked_differences(original, base, {width, exponent_bits, row_values, seed % 2 * 1001});
    const DeltaChunkMap map = map_differences(chunk, original.size());
    seen["zero bits"].insert(map.grid.zero_bits > 0 ? 1 : 0);
    seen["floor"].insert(map.grid.floor_exponent > 0 ? 1 : 0);
    seen["row scales"].insert(map.row_scales_offset > 0 ? 1 : 0);
    seen["column scales"].insert(map.column_scales_offset > 0 ? 1 : 0);
    seen["classes"].insert(map.classes.count > 1 ? 1 : 0);
    seen["levels"].insert(map.stream.level_count > 1 ? 1 : 0);
  }
  for (const auto& [part, forms] : seen) EXPECT_EQ(forms.size(), 2) << part;
}

TEST(Differences, EveryBitPatternSurvivesAsAValueAndAsABase) {
  std::vector<std::uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  const ByteVector base = weights(4 * patterns.size());
  for (const bool is_in_base : {false, true}) {
    std::array<ByteVector, 2> pair = {tuned(base, 1), base};
    for (const std::uint16_t pattern : patterns) {
      std::memcpy(&pair[is_in_base ? 1 : 0][std::size_t{8} * pattern], &pattern, 2);
    }
    checked_differences(pair[0], pair[1], kBf16);
  }
  const Bytes bytes = std::as_bytes(std::span(patterns));
  const ByteVector all(bytes.begin(), bytes.end());
  for (const Contents contents : {kBf16, {2, 5}, {1, 4}, {4, 8}}) {
    for (const std::uint64_t reach : {1, 100}) {
      checked_differences(stepped(all, contents.float_bytes, 1, 1, reach), all, contents);
    }
  }
}

TEST(Differences, CostLittleMoreThanTheirEntropyGivenTheBasesExponent) {
  const ByteVector base = weights(kChunkValues);
  for (const float spread : {1e-4F, 1e-3F}) {
    const ByteVector original = tuned(base, 1, spread);
    const auto ordered = [](std::uint16_t bits) { return bits < 0x8000 ? bits : 0x7fff - bits; };
    std::map<int, std::map<int, double>> counts;
    for (std::size_t at = 0; at < base.size(); at += 2) {
      const auto from = integer_at<std::uint16_t>(&base[at]);
      ++counts[from >> 7 & 0xff][ordered(integer_at<std::uint16_t>(&original[at])) - ordered(from)];
    }
    double bits = 0;
    for (const auto& [exponent, moves] : counts) {
      double total = 0;
      for (const auto& [move, count] : moves) total += count;
      for (const auto& [move, count] : moves) bits -= count * std::log2(count / total) / kChunkValues;
    }
    EXPECT_LT(checked_choice(original, kBf16, base).bits, bits + 0.1) << spread;
  }
}

TEST(Differences, OfOneValueInAHundredCostAlmostNothing) {
  const ByteVector base = weights(kChunkValues);
  EXPECT_LT(checked_choice(stepped(base, 2, 100), kBf16, base).bits, 0.12);
  EXPECT_EQ(checked_choice(base, kBf16, base).codec, Codec::unchanged);
}

TEST(Differences, AreNeverWorseThanCodingAlone) {
  const ByteVector base = weights(kChunkValues / 4);
  for (const ByteVector& original : {weights(kChunkValues / 4, 2), weights(kChunkValues / 4, 2, "pruned"),
                                     tuned(base, 1, 0.02F), tuned(base, 1, 0.1F), ByteVector(base.size())}) {
    EXPECT_LE(checked_choice(original, kBf16, base).bits, checked_choice(original, kBf16).bits);
  }
}

TEST(Ladders, FitEachShapeOfBlockFromAnyPlaceInAMatrix) {
  constexpr std::size_t kRowValues = 1000;
  for (const auto& [rows, columns] : {std::pair(128, 128), {1, 1000}, {1, 128}, {1000, 1000}}) {
    SCOPED_TRACE(std::to_string(rows) + " x " + std::to_string(columns));
    const ByteVector matrix = testing::through_fp8(weights(300 * kRowValues), kRowValues, rows, columns);
    for (const std::ptrdiff_t first : {0, 130'777}) {
      const Choice choice = checked_choice({matrix.begin() + 2 * first, matrix.end()},
                                           {2, 8, kRowValues, static_cast<std::uint64_t>(first)});
      EXPECT_EQ(choice.codec, Codec::ladders);
      EXPECT_LT(choice.bits, rows * columns == 128 ? 7.8 : 6.9);
    }
  }
}

TEST(Ladders, GiveWayToTheFloatCodecOverOneStrayValue) {
  const ByteVector matrix = testing::through_fp8(weights(1 << 16), 256, 128, 128);
  for (const std::uint16_t outlier : {0x0001, 0x8000, 0x7f80, 0xffff, 0x3c01, 0x7f7f}) {
    ByteVector spoiled = matrix;
    std::memcpy(&spoiled[20], &outlier, 2);
    EXPECT_LT(checked_choice(spoiled, {2, 8, 256}).bits, 10.7) << outlier;
  }
}

TEST(UnknownBytes, GetTheCodecThatTheirTypeWould) {
  const ByteVector narrow = weights(100'000);
  ByteVector wide = testing::noise(2 * narrow.size());
  for (std::size_t at = 0; at < narrow.size(); at += 2) std::memcpy(&wide[2 * at + 2], &narrow[at], 2);
  std::vector<std::uint32_t> numbers(50'000, 0);
  for (std::size_t at = 0; at < numbers.size(); ++at) numbers[at] = at % 1001;
  const Bytes integers = std::as_bytes(std::span(numbers));
  constexpr Contents kUnknown = {.is_unknown = true};
  EXPECT_EQ(checked_choice(narrow, kUnknown).bits, checked_choice(narrow, kBf16).bits);
  EXPECT_EQ(checked_choice(wide, kUnknown).bits, checked_choice(wide, {4, 8}).bits);
  EXPECT_EQ(checked_choice({integers.begin(), integers.end()}, kUnknown).codec, Codec::zstd);
  EXPECT_EQ(checked_choice(testing::noise(100'000), kUnknown).codec, Codec::raw);
}

}  // namespace
}  // namespace welter::codec
