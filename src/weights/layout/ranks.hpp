// Both `palette` and `huffman` store a weight's high byte as a sign and a rank in its row's palette.
#pragma once

#include "base/simt/palette.hpp"
#include "weights/layout/geometry.hpp"

namespace welter::layout {

/// The palettes of a thread's two rows.
using ThreadPalettes = Words<4>;

/// One thread's step, as a code delivers it.
struct RankedQuads {
  QuadWords ranks;  ///< Each of the low four nibbles holds a rank. Higher bits are undefined.
  QuadWords signs;  ///< The top bit of each byte holds a sign. Other bits are undefined.

  [[nodiscard]] WELTER_HOST_DEVICE Word high_bytes(int quad, const ThreadPalettes& palettes) const {
    const int palette = 2 * row_of(quad);
    return pick_bytes(palettes[palette], palettes[palette + 1], ranks[quad]) | (signs[quad] & kSignBits);
  }
};

/// The ranks of a quad's high bytes. A class outside the palette gets rank 0, the cheapest, and will need a patch.
WELTER_HOST_DEVICE Word find_ranks(Word high, const ThreadPalettes& palettes, int quad) {
  const int palette = 2 * row_of(quad);
  Word ranks = 0;
  WELTER_UNROLL
  for (int weight = 0; weight < 4; ++weight) {
    const Word wanted = (high >> 8 * weight & 0x7f) * 0x01010101;
    // Classes are below 128, so subtracting from 0x80 leaves a byte's top bit set only where two are equal.
    const Word in_first = (kSignBits - (palettes[palette] ^ wanted)) & kSignBits;
    const Word in_second = (kSignBits - (palettes[palette + 1] ^ wanted)) & kSignBits;
    // Multiplying by the one set bit moves the matching byte of the constant to the top.
    const Word rank = ((in_first >> 7) * 0x00010203 + (in_second >> 7) * 0x04050607) >> 24;
    ranks |= rank << 4 * weight;
  }
  return ranks;
}

}  // namespace welter::layout
