// Where the parts of a packed matrix lie in its bytes.
#pragma once

#include <cstddef>

#include "weights/layout/code.hpp"

namespace welter::layout {

/// Offsets from the start of the matrix, where the low plane is. A section that a layout lacks is empty.
struct SectionOffsets {
  std::int64_t codes = 0;
  std::int64_t palettes = 0;
  std::int64_t tile_headers = 0;
  std::int64_t table = 0;
  std::int64_t tail_offsets = 0;  ///< This section has one word for each tile, and one for the end.
  std::int64_t tails = 0;
};

SectionOffsets section_offsets(const MatrixInfo& info);

Geometry geometry_of(const MatrixInfo& info);

/// A matrix as a decoder reads it. The planes need not be adjacent: after a pipeline's first step, the code plane lies
/// in scratch memory and has a different layout from the matrix.
struct Sections {
  Layout layout = Layout::dense;
  Geometry geometry;
  const std::byte* low = nullptr;
  const std::byte* codes = nullptr;
  const std::byte* palettes = nullptr;
  const std::byte* tile_headers = nullptr;
  DecodeTable table;
  const std::byte* tail_offsets = nullptr;
  const std::byte* tails = nullptr;

  [[nodiscard]] WELTER_HOST_DEVICE Word tail_offset(std::int64_t tile) const {
    return load<Word>(tail_offsets + tile * std::int64_t{sizeof(Word)});
  }
  [[nodiscard]] WELTER_HOST_DEVICE const std::byte* tail_at(Word offset) const {
    return tails + std::int64_t{offset} * kTailUnitBytes;
  }

  template <class Code>
  [[nodiscard]] WELTER_HOST_DEVICE const std::byte* tile_header(int row_tile, int column_tile) const {
    if constexpr (HasTileHeaders<Code>) {
      return tile_headers + Code::TileHeader::position(geometry, row_tile, column_tile);
    } else {
      return nullptr;
    }
  }

  /// Returns where a tile's tail starts and ends, in units of kTailUnitBytes.
  template <class Code>
  [[nodiscard]] WELTER_HOST_DEVICE Words<2> tail_range(int row_tile, int column_tile) const {
    if constexpr (HasTileHeaders<Code>) {
      return Code::tail_range(tile_header<Code>(row_tile, column_tile), column_tile);
    } else {
      const std::int64_t index = geometry.tile_index(row_tile, column_tile);
      return {{tail_offset(index), tail_offset(index + 1)}};
    }
  }

  template <class Code>
  [[nodiscard]] WELTER_HOST_DEVICE TileBytes tile(int row_tile, int column_tile) const {
    const std::int64_t step = geometry.step_index(row_tile, column_tile);
    return {low + step * LowPlane::kStepBytes, codes + step * Code::CodePlane::kStepBytes,
            Code::kHasTails ? tail_at(tail_range<Code>(row_tile, column_tile)[0]) : nullptr,
            tile_header<Code>(row_tile, column_tile), geometry.steps_in(column_tile)};
  }

  template <class Code>
  [[nodiscard]] WELTER_HOST_DEVICE ThreadPalettes thread_palettes(int row_tile, int thread) const {
    if constexpr (Code::kRanked) {
      return load<ThreadPalettes>(palettes, (row_tile * kTileRows + first_row_of(thread)) / 2);
    } else {
      return {};
    }
  }
};

Sections sections_of(const PackedView& matrix);

/// The bytes of one step in a layout's code plane.
int code_step_bytes(Layout layout);

/// The bytes of a whole tile's two planes.
int tile_plane_bytes(Layout layout);

}  // namespace welter::layout
