// The prefix code of the `huffman` layout. One *symbol* is the four ranks of a quad.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/simt/bits.hpp"

namespace welter::layout {

using namespace simt;

inline constexpr int kSymbols = 1 << 12;

/// With this limit a step's eight codewords always fit in three registers.
inline constexpr int kMaxCodeBits = 12;

WELTER_HOST_DEVICE constexpr Word symbol_of(Word ranks) {
  return (ranks & 07) | (ranks >> 1 & 070) | (ranks >> 2 & 0700) | (ranks >> 3 & 07000);
}

WELTER_HOST_DEVICE constexpr Word ranks_of(Word symbol) {
  return (symbol & 07) | (symbol & 070) << 1 | (symbol & 0700) << 2 | (symbol & 07000) << 3;
}

/// What the encoder writes for a symbol. A rare symbol borrows another's codeword, and patches make up the difference.
struct Codeword {
  Word bits : 12;  ///< The first bit is the lowest.
  Word length : 4;
  Word ranks : 16;  ///< These are the ranks that it decodes to.
};

/// Maps the next bits of a stream to an entry. The entry's high half holds the ranks. Its low half holds the codeword's
/// length, so that the entry can serve as a shift count without masking.
struct DecodeTable {
  const std::byte* entries = nullptr;
  Word offset_mask = 0;  ///< The offset of the last entry.

  [[nodiscard]] WELTER_HOST_DEVICE int bytes() const { return static_cast<int>(offset_mask + sizeof(Word)); }

  /// Takes the stream shifted up by two bits, so that one mask turns it into an offset.
  [[nodiscard]] WELTER_HOST_DEVICE Word look_up(Word scaled_stream) const {
    return load<Word>(entries + (scaled_stream & offset_mask));
  }
};

struct Codebook {
  std::vector<Codeword> codewords;  ///< One for each symbol.
  std::vector<Word> decode_table;
};

/// The code that makes a matrix with these counts of each symbol cheapest, its patches and table included.
Codebook build_codebook(std::span<const std::uint64_t> symbol_counts);

}  // namespace welter::layout
