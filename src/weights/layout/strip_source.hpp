// What an encoder reads and where it writes.
#pragma once

#include "base/simt/warp.hpp"
#include "weights/layout/codebook.hpp"
#include "weights/layout/ranks.hpp"
#include "welter/matrix.hpp"

namespace welter::layout {

/// The result of measuring a strip.
struct StripSize {
  std::uint16_t tail_words = 0;
  std::uint16_t patches : 15 = 0;
  std::uint16_t verbatim : 1 = 0;
};

/// The arrays that the steps of encoding work on, all on one device. Each step fills in what the next one reads.
struct EncodeArrays {
  Layout layout = Layout::dense;
  Geometry geometry;
  const Bf16* weights = nullptr;
  std::byte* palettes = nullptr;  ///< A RowPalette for each row, and for the rows that pad the last tile.
  std::byte* tile_headers = nullptr;
  const Codeword* codebook = nullptr;
  StripSize* strip_sizes = nullptr;
  const Word* tail_offsets = nullptr;
  std::byte* low = nullptr;
  std::byte* codes = nullptr;
  std::byte* tails = nullptr;  ///< This must be zero before strips are written.

  [[nodiscard]] WELTER_HOST_DEVICE int padded_rows() const { return geometry.row_tiles() * kTileRows; }
  [[nodiscard]] WELTER_HOST_DEVICE std::int64_t strips() const { return geometry.tiles() * kStrips; }
};

/// One strip of the dense matrix, as its lanes see it.
template <class Code>
class StripSource {
 public:
  WELTER_HOST_DEVICE StripSource(const EncodeArrays& encode_arrays, std::int64_t strip_index)
      : arrays(encode_arrays),
        strip(static_cast<int>(strip_index % kStrips)),
        row_tile(static_cast<int>(strip_index / kStrips % arrays.geometry.row_tiles())),
        column_tile(static_cast<int>(strip_index / kStrips / arrays.geometry.row_tiles())),
        steps(arrays.geometry.steps_in(column_tile)) {}

  [[nodiscard]] WELTER_HOST_DEVICE int thread(int lane) const { return strip * kLanes + lane; }

  [[nodiscard]] WELTER_HOST_DEVICE ThreadPalettes palettes(int lane) const {
    if constexpr (Code::kRanked) {
      return load<ThreadPalettes>(arrays.palettes, first_row(lane) / 2);
    } else {
      return {};
    }
  }

  /// Padding is the row's commonest class over a zero low byte. That is the cheapest value to code, and it is finite,
  /// so that it vanishes against the zeros that pad the activations.
  [[nodiscard]] WELTER_HOST_DEVICE StepWeights weights(int lane, int step, const ThreadPalettes& padding) const {
    const int first_column = column_tile * kTileColumns + step * kStepColumns;
    StepWeights weights{};
    WELTER_UNROLL
    for (int quad = 0; quad < kStepQuads; ++quad) {
      const int row = first_row(lane) + row_of(quad);
      WELTER_UNROLL
      for (int weight = 0; weight < 4; ++weight) {
        const int column = first_column + column_of(lane, quad, weight);
        const Word value = row < arrays.geometry.out_features && column < arrays.geometry.in_features
                               ? arrays.weights[std::int64_t{row} * arrays.geometry.in_features + column]
                               : (padding[2 * row_of(quad)] & 0xff) << 8;
        weights.low[quad] |= (value & 0xff) << 8 * weight;
        weights.high[quad] |= value >> 8 << 8 * weight;
      }
    }
    return weights;
  }

  /// Writes a lane's step into both planes.
  template <int Count>
  WELTER_HOST_DEVICE void write_planes(int lane, int step, const QuadWords& low, const Words<Count>& code) const {
    const std::int64_t first_step = arrays.geometry.step_index(row_tile, column_tile);
    LowPlane::write(arrays.low + first_step * LowPlane::kStepBytes, step, thread(lane), low);
    Code::CodePlane::write(arrays.codes + first_step * Code::CodePlane::kStepBytes, step, thread(lane), code);
  }

  const EncodeArrays& arrays;
  const int strip;
  const int row_tile;
  const int column_tile;
  const int steps;

 private:
  [[nodiscard]] WELTER_HOST_DEVICE int first_row(int lane) const {
    return row_tile * kTileRows + first_row_of(thread(lane));
  }
};

}  // namespace welter::layout
