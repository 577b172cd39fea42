#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "storage/codec/chunk.hpp"
#include "storage/codec/dispatch.hpp"
#include "storage/codec/rans.hpp"
#include "support/warp_decoder.hpp"

namespace welter::codec {
namespace {

using testing::ByteVector;
using testing::weights;

/// Every instruction set must write the same chunk, and every decoder must give the original back.
ByteVector checked_chunk(const ByteVector& original, std::uint32_t value_bytes) {
  ByteVector first;
  for (const Kernels* kernels : supported_kernels()) {
    SCOPED_TRACE(kernels->name);
    ByteVector chunk;
    encode_floats(*kernels, original, value_bytes, chunk);
    if (first.empty()) first = chunk;
    EXPECT_TRUE(chunk == first);
    ByteVector decoded(original.size());
    decode_floats(*kernels, first, decoded);
    EXPECT_TRUE(decoded == original);
  }
  EXPECT_TRUE(testing::decode_as_warps(first, original.size()) == original);
  return first;
}

double entropy_bits(const ByteVector& bf16) {
  std::vector<double> counts(1 << 16);
  for (std::size_t at = 0; at < bf16.size(); at += 2) ++counts[integer_at<std::uint16_t>(&bf16[at])];
  const double values = static_cast<double>(bf16.size()) / 2;
  double bits = 0;
  for (const double count : counts) bits -= count > 0 ? count / values * std::log2(count / values) : 0;
  return bits;
}

double bits_a_value(std::size_t stored_bytes, std::size_t values) {
  return 8.0 * static_cast<double>(stored_bytes) / static_cast<double>(values);
}

TEST(Kernels, EachSetThatRunsHereIsTestedAndTheOthersAreNamed) {
  const std::vector<const Kernels*> supported = supported_kernels();
  const ByteVector bytes = testing::noise(100'000);
  for (const Kernels* kernels : supported) {
    EXPECT_EQ(kernels->checksum(nullptr, 0), 0x2d06800538d394c2) << "XXH3's published value for no bytes";
    for (const std::size_t count : {1, 240, 241, 1025, 100'000}) {
      EXPECT_EQ(kernels->checksum(bytes.data(), count), kPortableKernels.checksum(bytes.data(), count));
    }
  }
#ifdef __aarch64__
  EXPECT_STREQ(supported.back()->name, "neon");
#else
  if (supported.size() < 3) GTEST_SKIP() << "this processor runs no set after " << supported.back()->name;
#endif
}

TEST(Kernels, DivideExactlyForEveryFrequency) {
  // The vector encoders divide by a reciprocal. Each frequency meets many states, the extremes among them.
  const ByteVector symbols(std::size_t{16} * kLanes, std::byte{7});
  for (std::uint32_t frequency = 1; frequency < kSlots; ++frequency) {
    const LevelTables tables = spread_level(
        {0, {0, 7}, {static_cast<std::uint8_t>(kSlots - frequency), static_cast<std::uint8_t>(frequency)}});
    States start;
    std::memcpy(&start, testing::noise(sizeof(States), frequency).data(), sizeof(States));
    for (std::uint8_t& top : start.bytes[2]) top = std::max<std::uint8_t>(top, 1);
    for (const int lane : {0, 1}) start.bytes[0][lane] = start.bytes[1][lane] = 255;
    start.bytes[2][0] = 255;
    start.bytes[2][1] = std::max(frequency - 1, 1U);
    std::set<std::string> results;
    for (const Kernels* kernels : supported_kernels()) {
      States states = start;
      ByteVector room(2 * symbols.size());
      Cursors<std::byte> cursors = {std::to_address(room.end()), &room[kMarginBytes]};
      kernels->rans_encode(tables, states, symbols.data(), symbols.size(), cursors);
      results.insert(std::string(text_of(std::as_bytes(std::span(&states, 1)))) +=
                     text_of({cursors.refills, std::to_address(room.end())}));
    }
    EXPECT_EQ(results.size(), 1) << frequency;
  }
}

TEST(Floats, OfEveryCharacterRoundTripAndReachEveryPartOfTheFormat) {
  std::map<std::string, std::set<std::uint32_t>> seen;
  for (std::uint64_t seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    const std::uint32_t value_bytes = 1U << seed % 3;
    const std::size_t bytes = (kGroupValues + seed * seed % 20'011) * value_bytes + seed % 5;
    const FloatChunkMap map =
        map_floats(checked_chunk(testing::odd_floats(bytes, value_bytes, seed), value_bytes), bytes);
    seen["zero bits"].insert(map.cut.zero_bits > 0 ? 1 : 0);
    seen["escapes"].insert(map.escapes > 0 ? 1 : 0);
    seen["levels"].insert(map.planes[0].level_count);
    for (int plane = 0; plane < map.cut.tail_planes(); ++plane) {
      const bool is_coded = map.planes[1 + plane].level_count > 0;
      seen[is_coded ? "coded planes" : "packed widths"].insert(is_coded ? plane : map.cut.plane_bits(plane));
    }
  }
  EXPECT_EQ(seen["zero bits"].size(), 2);
  EXPECT_EQ(seen["escapes"].size(), 2);
  EXPECT_GE(seen["levels"].size(), 4);
  EXPECT_EQ(seen["coded planes"].size(), kMaxTailPlanes);
  EXPECT_EQ(seen["packed widths"].size(), 8);
}

TEST(Floats, EveryBitPatternSurvivesAloneAndAmongWeights) {
  std::vector<std::uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  const Bytes bytes = std::as_bytes(std::span(patterns));
  ByteVector scattered = weights(8 * patterns.size());
  for (const std::uint16_t pattern : patterns) std::memcpy(&scattered[std::size_t{16} * pattern], &pattern, 2);
  for (const std::uint32_t value_bytes : {1, 2, 4}) {
    checked_chunk({bytes.begin(), bytes.end()}, value_bytes);
    checked_chunk(scattered, value_bytes);
  }
}

TEST(Floats, WeightsComeCloseToTheirEntropy) {
  constexpr std::size_t kValues = kChunkBytes / 2;
  const std::map<std::string_view, double> allowed = {
      {"gaussian", 0.025}, {"heavy", 0.025}, {"quiet-rows", 0.07}, {"outliers", 0.04}};
  for (const auto& [kind, excess] : allowed) {
    const ByteVector original = weights(kValues, 1, kind);
    EXPECT_LT(bits_a_value(checked_chunk(original, 2).size(), kValues), entropy_bits(original) + excess) << kind;
  }
  EXPECT_LT(bits_a_value(checked_chunk(weights(kValues, 1, "pruned"), 2).size(), kValues), 7.9);
}

TEST(Floats, WidenedFromBf16CostNoMoreThanBf16) {
  const ByteVector narrow = weights(kChunkBytes / 4);
  ByteVector wide(kChunkBytes);
  for (std::size_t at = 0; at < narrow.size(); at += 2) std::memcpy(&wide[2 * at + 2], &narrow[at], 2);
  wide[400] = std::byte{1};  // One value that was not widened must not spoil the rest.
  EXPECT_LT(checked_chunk(wide, 4).size(), checked_chunk(narrow, 2).size() * 1001 / 1000);
}

TEST(Streams, CodeSymbolsThatTheSampleNeverSaw) {
  const ByteVector symbols = testing::noise(std::size_t{40} * kLanes);
  for (const Kernels* kernels : supported_kernels()) {
    ByteVector stored;
    ByteWriter out(stored);
    write_stream(*kernels, std::array{Stretch{Counts{1}}}, symbols, out);
    ByteReader in(stored);
    ByteVector lists;
    StreamDecoder decoder(*kernels, map_stream(in, symbols.size()), stored, lists);
    ByteVector decoded(symbols.size());
    decoder.decode(decoded);
    decoder.finish();
    EXPECT_TRUE(decoded == symbols);
  }
}

TEST(Chunks, TakeTheSmallestCodecAndNeverGrow) {
  const auto codec_for = [](const ByteVector& original, std::uint32_t float_bytes) {
    const Chunk chunk = encode_chunk(original, {float_bytes});
    EXPECT_LE(chunk.stored.size(), original.size());
    ByteVector decoded(original.size());
    decode_chunk(chunk, decoded);
    EXPECT_TRUE(decoded == original);
    return chunk.codec;
  };
  ByteVector repeated_rows;
  for (int row = 0; row < 100; ++row) ByteWriter(repeated_rows).append(weights(576));
  EXPECT_EQ(codec_for(weights(100'000), 2), Codec::floats);
  EXPECT_EQ(codec_for(weights(100'000), 0), Codec::zstd);
  EXPECT_EQ(codec_for(repeated_rows, 2), Codec::zstd);
  EXPECT_EQ(codec_for(ByteVector(kChunkBytes), 4), Codec::zstd);
  for (const std::size_t bytes : {1, 1023, 1024, 8192, 1 << 20})
    EXPECT_EQ(codec_for(testing::noise(bytes), 2), Codec::raw);
}

}  // namespace
}  // namespace welter::codec
