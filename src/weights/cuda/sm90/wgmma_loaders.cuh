// The three producer warps that fill the Hopper kernel's rings. They are separate so that none is held up by another's
// wait: the planes can load at once, the tails wait for their offsets, and the activations wait for the previous
// kernel. With wide tiles, a fourth warp stores the outputs.
#pragma once

#include <utility>

#include "base/cuda/ptx/bulk_copy.cuh"
#include "weights/cuda/sm90/tensor_maps.hpp"
#include "weights/cuda/sm90/wgmma_block.cuh"
#include "weights/cuda/sm90/wgmma_outputs.cuh"

namespace welter::cuda {

template <class Block>
class WgmmaLoader {
  using Code = typename Block::Code;
  static constexpr int kTokens = Block::kTokens;

 public:
  __device__ explicit WgmmaLoader(const Block& block) : block_(block), matrix_(block.arguments.matrix) {}

  __device__ __forceinline__ void run(int loader_warp, const TensorMaps& maps) {
    Ring ring = loader_warp >= kActivations ? block_.activation_ring() : block_.weight_ring();
    OutputStorer<Block> storer(block_, maps.outputs);
    if (!Block::kGrouped && loader_warp == kActivations && ptx::elect()) {
      ptx::prefetch_tensor_map(maps.activations);
      ptx::prefetch_tensor_map(maps.last_activations);
    }
    block_.for_work([&](const Work& work) {
      if (loader_warp == kPlanes) {
        load_planes(work, ring);
      } else if (loader_warp == kTails && Code::kHasTails) {
        load_tails(work, ring);
      } else if (!Block::kGrouped && loader_warp == kActivations) {
        load_activations(work, ring, maps);
      } else {
        start();
        if constexpr (is_wide(kTokens)) {
          if (loader_warp == kOutputs) storer.store(work, ring);
        }
      }
      // The cluster barrier in `reduce_split_k` counts every thread.
      if (block_.splits_in_cluster()) ptx::cluster_sync();
    });
    start();
    if (loader_warp == kActivations && block_.multicasts()) outlive_partner(ring);
  }

  /// Prefetches the first weights into L2 while the block sets up, which takes about a microsecond. One warp calls it.
  __device__ __forceinline__ void prefetch_first_tiles() const {
    constexpr int kTilesAhead = 4;
    auto cursor = block_.first_cursor();
    if (!block_.has_work(cursor)) return;
    const Work work = block_.template take_work<Block::kTokens>(cursor);
    const layout::Geometry& geometry = matrix_.geometry;
    const int row_tiles = min(block_.consumers(), geometry.row_tiles() - work.first_row_tile);
    if (row_tiles <= 0 || !ptx::elect()) return;
    const ptx::CachePolicy policy = weight_policy();
#pragma unroll 1
    for (int tile = work.first_column_tile(), ahead = 0; tile < work.end_column_tile() && ahead < kTilesAhead;
         ++tile, ahead += block_.consumers()) {
      const std::int64_t step = geometry.step_index(work.first_row_tile, tile);
      const int steps = row_tiles * geometry.steps_in(tile);
      ptx::bulk_prefetch(matrix_.low + step * layout::LowPlane::kStepBytes, steps * layout::LowPlane::kStepBytes,
                         policy);
      ptx::bulk_prefetch(matrix_.codes + step * Code::CodePlane::kStepBytes, steps * Code::CodePlane::kStepBytes,
                         policy);
    }
  }

 private:
  enum Role { kPlanes, kTails, kActivations, kOutputs };

  /// Waits until the barriers are initialised. Each loader calls it as late as it can before it first uses one. Returns
  /// true on the first call.
  __device__ __forceinline__ bool start() {
    if (std::exchange(has_started_, true)) return false;
    block_.wait_for_barriers();
    return true;
  }

  /// The block must not end before its partner's last arrivals at its barriers have landed.
  __device__ __forceinline__ void outlive_partner(Ring& ring) const {
#pragma unroll 1
    for (int stage = 0; stage < block_.arguments.shared.activation_stages; ++stage, ring.advance())
      ring.wait_until_empty();
  }

  __device__ ptx::CachePolicy weight_policy() const {
    return ptx::cache_policy(block_.arguments.tokens <=
                             kTokens * (Block::kGrouped ? block_.arguments.groups.count : 1));
  }

  __device__ __forceinline__ void load_planes(const Work& work, Ring& ring) {
    using CodePlane = typename Code::CodePlane;
    const layout::Geometry& geometry = matrix_.geometry;
    const WeightStage<Code> stage = block_.weight_stage();
    const ptx::CachePolicy policy = weight_policy();
    const int row_tile = work.row_tile(0, geometry);
    const int row_tiles = min(block_.consumers(), geometry.row_tiles() - row_tile);
    const auto copy = [&](int to, const std::byte* from, int bytes) {
      ptx::bulk_copy(block_.address(block_.weights_offset(ring.stage()) + to), from, bytes, ring.full(), policy);
    };
    const auto copy_steps = [&](int place, std::int64_t step, int steps) {
      copy(stage.low(place), matrix_.low + step * layout::LowPlane::kStepBytes, steps * layout::LowPlane::kStepBytes);
      copy(stage.codes(place), matrix_.codes + step * CodePlane::kStepBytes, steps * CodePlane::kStepBytes);
    };
    if (start() && Block::kGrouped) load_table();
#pragma unroll 1
    for (int tile = work.first_column_tile(); tile < work.end_column_tile(); ++tile, ring.advance()) {
      const bool opens = tile == work.first_column_tile();
      const int steps = geometry.steps_in(tile);
      const int rows_bytes = layout::HasTileHeaders<Code> || (Code::kRanked && opens) ? stage.kRowsBytes : 0;
      ring.wait_until_empty();
      if (ptx::elect()) {
        ring.full().arrive_expecting(row_tiles * (steps * (stage.kPlaneBytes / layout::kTileSteps) + rows_bytes));
        if (steps == layout::kTileSteps) [[likely]] {
          copy_steps(0, geometry.tile_index(row_tile, tile) * layout::kTileSteps, row_tiles * layout::kTileSteps);
        } else {
#pragma unroll 1
          for (int place = 0; place < row_tiles; ++place)
            copy_steps(place, geometry.step_index(row_tile + place, tile), 1);
        }
        if (rows_bytes != 0) {
          copy(stage.rows(0),
               layout::HasTileHeaders<Code> ? matrix_.tile_header<Code>(row_tile, tile)
                                            : matrix_.palettes + row_tile * kTilePaletteBytes,
               row_tiles * rows_bytes);
        }
      }
      __syncwarp();  // No lane may still be waiting for this phase when the stage is used again.
    }
  }

  /// Each consumer has eight lanes, which take turns. So a lane fetches the offsets of its next tail eight tiles early.
  __device__ __forceinline__ void load_tails(const Work& work, Ring& ring) {
    constexpr int kTurns = simt::kLanes / kMaxConsumers;
    const int consumer = lane_ / kTurns;
    const int turn = lane_ % kTurns;
    const int row_tile = work.row_tile(min(consumer, block_.consumers() - 1), matrix_.geometry);
    const auto fetch_range = [&](int tile) {
      return matrix_.tail_range<Code>(row_tile, min(tile, work.end_column_tile() - 1));
    };
    const ptx::CachePolicy policy = weight_policy();
    simt::Words<2> next = fetch_range(work.first_column_tile() + turn);
    start();
#pragma unroll 1
    for (int first_tile = work.first_column_tile(); first_tile < work.end_column_tile(); first_tile += kTurns) {
      const std::byte* tail = matrix_.tail_at(next[0]);
      // A consumer past the last row reads the last row's tail.
      const int bytes =
          row_tile - work.row_tile(0, matrix_.geometry) == consumer ? (next[1] - next[0]) * layout::kTailUnitBytes : 0;
      next = fetch_range(first_tile + kTurns + turn);
#pragma unroll 1
      for (int due = 0; due < min(kTurns, work.end_column_tile() - first_tile); ++due, ring.advance()) {
        ring.wait_until_empty();
        __syncwarp();  // A lane that does not arrive must see this phase before the others let the next one end.
        if (due == turn && consumer < block_.consumers()) {
          ring.full().arrive_expecting(bytes);
          if (bytes != 0) {
            ptx::bulk_copy(block_.address(block_.weights_offset(ring.stage()) + block_.weight_stage().tail(consumer)),
                           tail, bytes, ring.full(), policy);
          }
        }
        __syncwarp();
      }
    }
  }

  __device__ __forceinline__ void load_table() const {
    if (Code::kHasTable && ptx::elect()) {
      block_.table_landed().arrive_expecting(matrix_.table.bytes());
      ptx::bulk_copy(block_.address(SharedOffsets::kTable), matrix_.table.entries, matrix_.table.bytes(),
                     block_.table_landed(), ptx::cache_policy(false));
    }
  }

  __device__ __forceinline__ void load_activations(const Work& work, Ring& ring, const TensorMaps& maps) {
    constexpr int kBoxTokens = box_tokens(kTokens);
    const int tokens = min(work.end_token - work.first_token, kTokens);
    if (start()) {
      load_table();
      ptx::wait_for_previous_kernel();
    }
#pragma unroll 1
    for (int step = work.first_column_tile() * layout::kTileSteps; step < work.end_step; ++step, ring.advance()) {
      ring.wait_until_empty();
      if (ptx::elect()) {
        ring.full().arrive_expecting(tokens * kTokenStepBytes);
#pragma unroll
        for (int first = 0; first < kTokens; first += kBoxTokens) {
          if (first > 0 && first >= tokens) break;
          const ptx::SharedAddress to =
              block_.address(block_.activations_offset(ring.stage()) + first * kTokenStepBytes);
          const CUtensorMap& map = tokens - first < kBoxTokens ? maps.last_activations : maps.activations;
          if (!block_.multicasts()) {
            ptx::copy_box(to, map, step * layout::kStepColumns, work.first_token + first, ring.full());
          } else if ((step & 1) == block_.rank()) {  // The blocks of a pair take turns to fetch for both.
            ptx::copy_box_to_pair(to, map, step * layout::kStepColumns, work.first_token + first, ring.full());
          }
        }
      }
      __syncwarp();
    }
    if (block_.stages_outputs(work)) lend_stages(block_.consumers(), ring);
  }

  const Block& block_;
  const layout::Sections& matrix_;
  const int lane_ = threadIdx.x % simt::kLanes;
  bool has_started_ = false;
};

}  // namespace welter::cuda
