#include "weights/layout/sections.hpp"

#include "weights/layout/codes.hpp"

namespace welter::layout {

int code_step_bytes(Layout layout) {
  return with_code(layout, []<class Code>(Code) { return Code::CodePlane::kStepBytes; });
}

int tile_plane_bytes(Layout layout) { return kTileSteps * (LowPlane::kStepBytes + code_step_bytes(layout)); }

Geometry geometry_of(const MatrixInfo& info) {
  return {static_cast<int>(info.out_features), static_cast<int>(info.in_features)};
}

SectionOffsets section_offsets(const MatrixInfo& info) {
  const Geometry geometry = geometry_of(info);
  const bool ranked = with_code(info.layout, []<class Code>(Code) { return Code::kRanked; });
  const std::int64_t palette_bytes = std::int64_t{geometry.row_tiles()} * kTileRows * std::int64_t{sizeof(RowPalette)};
  const auto index_bytes = round_up<std::int64_t>((geometry.tiles() + 1) * std::int64_t{sizeof(Word)}, kTailUnitBytes);
  const std::int64_t header_bytes = with_code(info.layout, [&]<class Code>(Code) -> std::int64_t {
    if constexpr (HasTileHeaders<Code>) return Code::TileHeader::section_bytes(geometry);
    return 0;
  });
  SectionOffsets offsets;
  offsets.codes = geometry.all_steps() * LowPlane::kStepBytes;
  offsets.palettes = offsets.codes + geometry.all_steps() * code_step_bytes(info.layout);
  offsets.tile_headers = offsets.palettes + (ranked ? palette_bytes : 0);
  offsets.table = offsets.tile_headers + header_bytes;
  offsets.tail_offsets = offsets.table + info.table_bytes;
  offsets.tails = offsets.tail_offsets + (ranked ? index_bytes : 0);
  return offsets;
}

Sections sections_of(const PackedView& matrix) {
  const SectionOffsets offsets = section_offsets(matrix.info);
  return {.layout = matrix.info.layout,
          .geometry = geometry_of(matrix.info),
          .low = matrix.data,
          .codes = matrix.data + offsets.codes,
          .palettes = matrix.data + offsets.palettes,
          .tile_headers = matrix.data + offsets.tile_headers,
          .table = {matrix.data + offsets.table, static_cast<Word>(matrix.info.table_bytes - sizeof(Word))},
          .tail_offsets = matrix.data + offsets.tail_offsets,
          .tails = matrix.data + offsets.tails};
}

}  // namespace welter::layout
