// Which part of a product a block computes.
#pragma once

#include "cuda/fused/arguments.hpp"

namespace welter::cuda {

struct Work {
  int first_row_tile;
  int first_step;
  int end_step;
  int first_token;
  int end_token;
  int first_row;  ///< The group's rows. Its first is column 0 of the output.
  int end_row;

  __device__ int first_column_tile() const { return static_cast<unsigned>(first_step) / layout::kTileSteps; }
  __device__ int end_column_tile() const { return ceil_div<unsigned>(end_step, layout::kTileSteps); }

  /// A consumer past the last row repeats the last tile and stores nothing, so that no barrier has to count it out.
  __device__ int row_tile(int consumer, const layout::Geometry& geometry) const {
    return min(first_row_tile + consumer, geometry.row_tiles() - 1);
  }
  /// The first of the two rows that one of the block's multiplying threads holds.
  __device__ int row_of(int block_thread) const {
    return first_row_tile * layout::kTileRows + layout::first_row_of(block_thread);
  }
};

namespace detail {

/// Finds the group and the tokens of the `tile`-th tile of tokens, counting only groups that have tokens.
/// Leaves the range of tokens empty if there are fewer tiles. The whole warp calls it.
template <int Tokens>
__device__ void find_group(const FusedArguments& arguments, int tile, Work& work) {
  const Groups& groups = arguments.groups;
  const int lane = threadIdx.x % layout::kLanes;
  const int share = ceil_div(groups.count, +layout::kLanes);
  const int first_group = min(lane * share, groups.count);
  const int end_group = min(first_group + share, groups.count);
  const auto start_of = [&](int group) {
    return group == 0 ? 0 : min(max(groups.token_ends[group - 1], 0), arguments.tokens);
  };
  const auto tiles_of = [&](int group) { return ceil_div(max(start_of(group + 1) - start_of(group), 0), Tokens); };

  int own_tiles = 0;
#pragma unroll 4
  for (int group = first_group; group < end_group; ++group) own_tiles += tiles_of(group);
  int tiles_through = own_tiles;
  for (int distance = 1; distance < layout::kLanes; distance *= 2) {
    const int before = __shfl_up_sync(~0U, tiles_through, distance);
    if (lane >= distance) tiles_through += before;
  }

  // At most one lane finds the tile; the others keep zeros, so that a maximum spreads the result.
  int group = 0;
  int first_token = 0;
  int end_token = 0;
  tile -= tiles_through - own_tiles;
  if (tile >= 0 && tile < own_tiles) {
    for (group = first_group; tile >= tiles_of(group); ++group) tile -= tiles_of(group);
    const int start = start_of(group);
    const int end = start_of(group + 1);
    // Wide tiles share a group's tokens evenly, since a narrow remainder would cost as much as half a tile.
    const int width = is_wide(Tokens) ? round_up(ceil_div(end - start, tiles_of(group)), +kExpertWidthStep) : Tokens;
    first_token = start + tile * width;
    end_token = min(first_token + width, end);
  }
  work.first_row = __reduce_max_sync(~0U, group) * groups.rows;
  work.first_token = __reduce_max_sync(~0U, first_token);
  work.end_token = __reduce_max_sync(~0U, end_token);
}

}  // namespace detail

/// The share of block `rank` in one item. Empty of tokens if there is no such item. The whole warp calls it.
template <int Tokens, bool MayBeGrouped = true>
__device__ __forceinline__ Work find_work(const FusedArguments& arguments, unsigned item, unsigned rank) {
  const Partition& partition = arguments.partition;
  Work work;
  const int band_start = partition.by_band_items.divide(item) * partition.band_tiles;
  const int within = item - band_start * partition.row_blocks;
  const int width = min(partition.band_tiles, partition.token_tiles - band_start);
  const int row_block =
      (width == partition.band_tiles ? partition.by_band_tiles : partition.by_last_band_tiles).divide(within);
  const int token_tile = band_start + within - row_block * width;
  if (!MayBeGrouped || arguments.groups.token_ends == nullptr) {
    work.first_row = 0;
    work.first_token = token_tile * Tokens;
    work.end_token = arguments.tokens;
  } else {
    detail::find_group<Tokens>(arguments, token_tile, work);
  }
  work.end_row = work.first_row + arguments.groups.rows;

  const unsigned sharer = partition.sharers > 1 ? rank : 0;
  work.first_row_tile =
      work.first_row / layout::kTileRows + (row_block * partition.sharers + sharer) * partition.consumers;
  const layout::Geometry& geometry = arguments.matrix.geometry;
  const int part = rank - sharer;
  work.first_step = partition.part_start(part, geometry.column_tiles());
  work.end_step = min(partition.part_start(part + 1, geometry.column_tiles()), geometry.steps());
  return work;
}

}  // namespace welter::cuda
