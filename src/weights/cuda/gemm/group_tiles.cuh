// The tiles of tokens of a grouped GEMM. Only the GPU knows the routing, so only it can count them.
#pragma once

#include "weights/cuda/gemm/arguments.hpp"

namespace welter::cuda {

/// All lanes of a warp must construct it and call its methods together. Each lane counts the tiles of a few groups.
template <int Tokens>
class GroupTiles {
 public:
  struct Tile {
    int group = 0;
    int first_token = 0;
    int end_token = 0;
  };

  __device__ explicit GroupTiles(const GemmArguments& arguments) : arguments_(arguments) {
    const int lane = threadIdx.x % simt::kLanes;
    const int groups = arguments.groups.count;
    const int lane_groups = ceil_div(groups, +simt::kLanes);
    first_group_ = min(lane * lane_groups, groups);
#pragma unroll 4
    for (int group = first_group_; group < min(first_group_ + lane_groups, groups); ++group)
      own_tiles_ += tiles_of(group);
    tiles_through_ = own_tiles_;
    for (int distance = 1; distance < simt::kLanes; distance *= 2) {
      const int before = __shfl_up_sync(~0U, tiles_through_, distance);
      if (lane >= distance) tiles_through_ += before;
    }
  }

  __device__ int count() const { return __reduce_max_sync(~0U, tiles_through_); }

  /// The result has no tokens if there is no such tile.
  __device__ Tile operator[](int index) const {
    // At most one lane finds the tile; the others keep zeros, so that a maximum spreads the result.
    Tile tile;
    index -= tiles_through_ - own_tiles_;
    if (index >= 0 && index < own_tiles_) {
      for (tile.group = first_group_; index >= tiles_of(tile.group); ++tile.group) index -= tiles_of(tile.group);
      const int start = start_of(tile.group);
      const int end = start_of(tile.group + 1);
      // A group's tokens are divided evenly among wide tiles, since a narrow remainder would cost as much as half a
      // tile.
      const int width =
          is_wide(Tokens) ? round_up(ceil_div(end - start, tiles_of(tile.group)), +kExpertWidthStep) : Tokens;
      tile.first_token = start + index * width;
      tile.end_token = min(tile.first_token + width, end);
    }
    return {__reduce_max_sync(~0U, tile.group), __reduce_max_sync(~0U, tile.first_token),
            __reduce_max_sync(~0U, tile.end_token)};
  }

 private:
  __device__ int start_of(int group) const {
    return group == 0 ? 0 : min(max(arguments_.groups.token_ends[group - 1], 0), arguments_.tokens);
  }
  __device__ int tiles_of(int group) const { return ceil_div(max(start_of(group + 1) - start_of(group), 0), Tokens); }

  const GemmArguments& arguments_;
  int first_group_;
  int own_tiles_ = 0;
  int tiles_through_;
};

}  // namespace welter::cuda
