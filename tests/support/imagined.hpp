// GPUs and matrices as the host sees them, for testing choices without either.
#pragma once

#include "weights/layout/sections.hpp"
#include "welter/matrix.hpp"

namespace welter::testing {

inline GpuProperties h100() { return {"H100", 90, 132, 233472, 232448, 50 << 20, std::int64_t{80} << 30}; }
inline GpuProperties h200() { return {"H200", 90, 132, 233472, 232448, 60 << 20, std::int64_t{140} << 30, 8, 4814}; }
inline GpuProperties a100() { return {"A100", 80, 108, 167936, 166912, 40 << 20, std::int64_t{40} << 30}; }
inline GpuProperties rtx5090() { return {"RTX 5090", 120, 170, 102400, 101376, 96 << 20, std::int64_t{32} << 30}; }

/// A matrix whose largest tail is `tail_bytes`.
inline MatrixInfo matrix(Layout layout, std::int64_t out_features, std::int64_t in_features, int tail_bytes) {
  const int tile_bytes = layout::tile_plane_bytes(layout) + (layout == Layout::dense ? 0 : tail_bytes);
  MatrixInfo info{layout, tile_bytes, out_features, in_features};
  info.packed_bytes = layout::geometry_of(info).tiles() * tile_bytes;
  info.table_bytes = layout == Layout::huffman ? 16384 : 0;
  return info;
}

}  // namespace welter::testing
