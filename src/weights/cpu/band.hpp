// The CPU's unit of work is a *band*: a few neighbouring rows of tiles, read column by column as they are stored.
//
// Layouts keep weights in the order that tensor cores want. The CPU leaves them so, and rearranges the activations to
// match, which are far fewer. Four neighbouring threads of a tile hold a *pair* of rows, and 64 contiguous bytes of a
// plane. Widening those bytes to FP32 gives *lines* of 16 values: for each thread, two of one row and two of the other.
//
// A CPU thread takes one band, and for each of its tiles:
//  1. For `huffman`, turns codewords into `palette`'s 4-bit codes, with a gather for each quad of 8 or 16 lanes.
//  2. Expands the codes to high bytes in the first-level cache, with byte shuffles for the rows' palettes, and applies
//     the patches. Decoding a matrix uses these two steps too.
//  3. Interleaves low and high bytes in registers, widens them to FP32, and multiplies them by a group of tokens.
#pragma once

#include "weights/layout/sections.hpp"

namespace welter::cpu {

inline constexpr int kLineValues = 16;
inline constexpr int kTilePairs = layout::kTileRows / 2;
/// The lines that one pair of rows has in a step.
inline constexpr int kStepLines = 2 * layout::kStepColumns / kLineValues;
inline constexpr int kTileLines = layout::kTileSteps * kStepLines;

struct alignas(64) Line {
  float at[kLineValues];
};

/// The column, within the step, of a value of one of its lines.
constexpr int column_in_step(int line, int value) {
  return layout::column_of(value / 4, line / 2 * 2, value % 2 * 2 + line % 2);
}

struct Band {
  const layout::Sections* matrix = nullptr;
  int first_row_tile = 0;
  int row_tiles = 0;
};

struct BandProduct {
  int tokens = 0;
  /// Indexed by [column tile][token][step][line]. Columns past the matrix's last are zero.
  const Line* activations = nullptr;
  /// Indexed by [row tile][token][pair]. The kernel adds to them, and the values of a row then add up to its output.
  Line* accumulators = nullptr;
};

/// A tile is read in several interleaved streams, which the hardware's prefetcher does not follow. Prefetching into L2
/// keeps more cache lines in flight than prefetching into L1. An address outside the matrix is harmless.
inline void prefetch(const std::byte* plane, std::ptrdiff_t offset) { __builtin_prefetch(plane + offset, 0, 2); }

}  // namespace welter::cpu
