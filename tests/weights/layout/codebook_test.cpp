#include "weights/layout/codebook.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace welter::layout {
namespace {

/// Whatever bits follow a codeword, the table must give back its ranks and its length.
void expect_decodable(const Codebook& codebook) {
  ASSERT_EQ(codebook.codewords.size(), kSymbols);
  for (const Codeword codeword : codebook.codewords) {
    const Word length = codeword.length;
    ASSERT_TRUE(length >= 1 && length <= kMaxCodeBits);
    for (std::size_t entry = codeword.bits; entry < codebook.decode_table.size(); entry += std::size_t{1} << length) {
      ASSERT_EQ(codebook.decode_table[entry], Word{codeword.ranks} << 16 | length);
    }
  }
}

TEST(Codebook, CodesAMatrixOfOneSymbol) {
  for (const int only : {0, 1, kSymbols - 1}) {
    std::vector<std::uint64_t> counts(kSymbols);
    counts[only] = 1000;
    const Codebook codebook = build_codebook(counts);
    expect_decodable(codebook);
    EXPECT_EQ(Word{codebook.codewords[only].ranks}, ranks_of(only));
    EXPECT_EQ(Word{codebook.codewords[only].length}, 1);
  }
}

TEST(Codebook, IsAPrefixCodeForAnyCounts) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 40; ++trial) {
    std::vector<std::uint64_t> counts(kSymbols);
    const std::uint64_t spread_bits = 1 + random() % 36;
    for (std::uint64_t left = random() % (2 << trial % 13); left > 0; --left) {
      const std::uint64_t count = std::uint64_t{1} << random() % spread_bits;
      counts[random() % kSymbols] = count;
    }
    expect_decodable(build_codebook(counts));
  }
}

TEST(Codebook, GivesPowersOfTwoTheirIdealLengths) {
  std::vector<std::uint64_t> counts(kSymbols);
  for (int symbol = 0; symbol < 11; ++symbol) counts[symbol] = std::uint64_t{1} << (30 - std::min(symbol, 9));
  const Codebook codebook = build_codebook(counts);
  for (int symbol = 0; symbol < 11; ++symbol) {
    EXPECT_EQ(Word{codebook.codewords[symbol].length}, std::min(symbol + 1, 10));
  }
}

TEST(Codebook, GivesASmallMatrixASmallTable) {
  std::vector<std::uint64_t> counts(kSymbols);
  std::fill_n(counts.begin(), 40, 10);
  EXPECT_EQ(build_codebook(counts).decode_table.size(), 256);
}

}  // namespace
}  // namespace welter::layout
