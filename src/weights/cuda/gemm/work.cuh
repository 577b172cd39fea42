// Which part of a product a block computes.
#pragma once

#include "weights/cuda/gemm/arguments.hpp"
#include "weights/cuda/gemm/group_tiles.cuh"

namespace welter::cuda {

struct Work {
  int first_row_tile;
  int first_step;
  int end_step;
  int first_token;
  int end_token;
  int first_row;  ///< The group's first row, which gives column 0 of the output.
  int end_row;

  __device__ int first_column_tile() const { return static_cast<unsigned>(first_step) / layout::kTileSteps; }
  __device__ int end_column_tile() const { return ceil_div<unsigned>(end_step, layout::kTileSteps); }

  /// A consumer past the last row repeats the last tile and stores nothing, so that every barrier can count on all
  /// consumers.
  __device__ int row_tile(int consumer, const layout::Geometry& geometry) const {
    return min(first_row_tile + consumer, geometry.row_tiles() - 1);
  }
  /// The first of the two rows that one of the block's multiplying threads holds.
  __device__ int row_of(int block_thread) const {
    return first_row_tile * layout::kTileRows + layout::first_row_of(block_thread);
  }
};

/// Returns the part of a work item that the block of this rank in its cluster computes. Past the last item, the result
/// has no tokens. All lanes of a warp must call it together.
template <int Tokens, bool MayBeGrouped = true>
__device__ __forceinline__ Work find_work(const GemmArguments& arguments, unsigned item, unsigned rank) {
  const Partition& partition = arguments.partition;
  Work work;
  const int band_start = partition.by_band_items.divide(item) * partition.band_tiles;
  const int within = item - band_start * partition.row_blocks;
  int row_block;
  if (!MayBeGrouped || arguments.groups.token_ends == nullptr) {
    const int width = min(partition.band_tiles, partition.token_tiles - band_start);
    row_block = (width == partition.band_tiles ? partition.by_band_tiles : partition.by_last_band_tiles).divide(within);
    work.first_row = 0;
    work.first_token = (band_start + within - row_block * width) * Tokens;
    work.end_token = arguments.tokens;
  } else {
    const GroupTiles<Tokens> tiles(arguments);
    const int width = min(partition.band_tiles, tiles.count() - band_start);
    row_block = static_cast<unsigned>(within) / max(width, 1);
    const bool exists = within < width * partition.row_blocks;
    const auto tile = tiles[exists ? band_start + within - row_block * width : -1];
    work.first_row = tile.group * arguments.groups.rows;
    work.first_token = tile.first_token;
    work.end_token = tile.end_token;
  }
  work.end_row = work.first_row + arguments.groups.rows;

  const unsigned multicast_rank = partition.multicast_blocks > 1 ? rank : 0;
  work.first_row_tile = work.first_row / layout::kTileRows +
                        (row_block * partition.multicast_blocks + multicast_rank) * partition.consumers;
  const layout::Geometry& geometry = arguments.matrix.geometry;
  const int part = rank - multicast_rank;
  work.first_step = partition.part_start(part, geometry.column_tiles());
  work.end_step = min(partition.part_start(part + 1, geometry.column_tiles()), geometry.steps());
  return work;
}

}  // namespace welter::cuda
