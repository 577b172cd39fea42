// The encoder's two passes for the `block` layout.
#pragma once

#include "layout/strip_encoder.hpp"

namespace welter::layout {

/// Writes the headers of the blocks that start in this strip.
template <>
WELTER_HOST_DEVICE void measure_strip<BlockCode>(const EncodeJob& job, std::int64_t strip_index) {
  constexpr int kStripRows = kTileRows / kStrips;
  constexpr int kTopExponent = 255;
  constexpr int kWidestSpan = 15;
  const StripSource<BlockCode> source(job, strip_index);
  if (source.column_tile % kBlockTiles != 0) return;
  const Geometry& geometry = job.geometry;
  std::byte* group = job.blocks + BlockGroup::position(geometry, source.row_tile, source.column_tile);
  for (int tile_row = source.strip * kStripRows; tile_row < (source.strip + 1) * kStripRows; ++tile_row) {
    const std::int64_t row = source.row_tile * kTileRows + tile_row;
    const int first_column = source.column_tile * kTileColumns;
    const int end_column =
        row < geometry.out_features ? std::min(first_column + kBlockColumns, geometry.in_features) : 0;
    const auto largest_exponent = [&](int flipped_bits) {
      return max_over_lanes([&](int lane) {
        int largest = 0;
        for (int column = first_column + lane; column < end_column; column += kLanes) {
          largest = std::max(largest, (job.weights[row * geometry.in_features + column] >> 7 & 0xff) ^ flipped_bits);
        }
        return largest;
      });
    };
    // Padding decodes to the base, which must therefore be finite.
    const int base = std::min(largest_exponent(kTopExponent) ^ kTopExponent, kTopExponent - kWidestSpan);
    const auto header = static_cast<std::uint16_t>(largest_exponent(0) - base > kWidestSpan ? BlockGroup::kRaw : base);
    for_lanes([&](int lane) {
      if (lane == 0) store(group, tile_row, header);
    });
  }
}

template <>
WELTER_HOST_DEVICE void write_strip<BlockCode>(const EncodeJob& job, std::int64_t strip_index) {
  const StripSource<BlockCode> source(job, strip_index);
  const std::byte* group = job.blocks + BlockGroup::position(job.geometry, source.row_tile, source.column_tile);
  std::byte* tail = job.tails + std::int64_t{BlockGroup::raw_range(group, source.column_tile)[0]} * kRawTileBytes;
  for_lanes([&](int lane) {
    const int thread = source.thread(lane);
    const Word headers = BlockGroup::thread_headers(group, thread);
    for (int step = 0; step < source.steps; ++step) {
      const StepWeights weights = source.weights(lane, step, {});
      QuadWords rest;
      Words<BlockCode::kWords> code{};
      Words<2> upper[2] = {};
      WELTER_UNROLL
      for (int quad = 0; quad < kStepQuads; ++quad) {
        const int row = row_of(quad);
        const int base = static_cast<int>(headers >> 16 * row & 0xff);
        rest[quad] = BlockCode::blend(weights.high[quad], weights.low[quad]);
        WELTER_UNROLL
        for (int weight = 0; weight < 4; ++weight) {
          const Word distance = std::max((weights.weight(quad, weight) >> 7 & 0xff) - base, 0);
          code[quad / 2] |= (distance & 15) << (8 * weight + 4 * row);
          upper[row][quad / 4] |= distance >> 4 << (8 * weight + quad / 2 % 2 * 4);
        }
      }
      source.write_planes(lane, step, rest, code);
      WELTER_UNROLL
      for (int row = 0; row < 2; ++row) {
        if ((headers >> 16 * row & BlockGroup::kRaw) == 0) continue;
        store(tail, BlockGroup::raw_index(group, first_row_of(thread) + row, step, thread), upper[row]);
      }
    }
  });
}

}  // namespace welter::layout
