// How every resident layout cuts up a matrix, and which weights a lane holds. docs/internals/layouts.md has pictures.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/simt/bits.hpp"

namespace welter::layout {

using namespace simt;

/// A *tile* is 64 rows by two *steps* of 64 columns; the last tile of a row may have one step. Its 128 *threads* are
/// four *strips* of 32 *lanes*: a strip is the 16 rows of one warp.
inline constexpr int kTileRows = 64;
inline constexpr int kStepColumns = 64;
inline constexpr int kTileSteps = 2;
inline constexpr int kTileColumns = kTileSteps * kStepColumns;
inline constexpr int kStrips = 4;
inline constexpr int kTileThreads = kStrips * kLanes;

/// In a step a thread holds eight *quads*: four weights of one row, one byte of each in a word.
inline constexpr int kStepQuads = 8;
using QuadWords = Words<kStepQuads>;

template <class T>
using PerStep = std::array<T, kTileSteps>;

/// This many threads of a tile hold weights of the same row.
inline constexpr int kRowThreads = 4;

/// A thread holds two neighbouring rows, so that it can store its two outputs as one word, or gate one by the other.
WELTER_HOST_DEVICE constexpr int first_row_of(int thread) { return thread / kRowThreads * 2; }

/// Returns which of the thread's two rows a quad is in.
WELTER_HOST_DEVICE constexpr int row_of(int quad) { return quad % 2; }

/// The column, within the step, of one weight. This is the order in which the tensor cores want their A operand.
WELTER_HOST_DEVICE constexpr int column_of(int thread, int quad, int weight) {
  return quad / 2 * 16 + weight / 2 * 8 + thread % kRowThreads * 2 + weight % 2;
}

struct Geometry {
  int out_features = 0;
  int in_features = 0;

  [[nodiscard]] WELTER_HOST_DEVICE int row_tiles() const { return ceil_div(out_features, kTileRows); }
  [[nodiscard]] WELTER_HOST_DEVICE int steps() const { return ceil_div(in_features, kStepColumns); }
  [[nodiscard]] WELTER_HOST_DEVICE int column_tiles() const { return ceil_div(in_features, kTileColumns); }
  [[nodiscard]] WELTER_HOST_DEVICE std::int64_t tiles() const { return std::int64_t{row_tiles()} * column_tiles(); }
  [[nodiscard]] WELTER_HOST_DEVICE std::int64_t all_steps() const { return std::int64_t{row_tiles()} * steps(); }

  [[nodiscard]] WELTER_HOST_DEVICE int steps_in(int column_tile) const {
    return column_tile * kTileColumns + kStepColumns < in_features ? kTileSteps : 1;
  }

  /// Tiles are stored column by column. Blocks that advance along their rows together then sweep memory in order,
  /// which loads all of its channels evenly whatever the shape.
  [[nodiscard]] WELTER_HOST_DEVICE std::int64_t tile_index(int row_tile, int column_tile) const {
    return std::int64_t{column_tile} * row_tiles() + row_tile;
  }
  /// The index of a tile's first step among all steps of the matrix.
  [[nodiscard]] WELTER_HOST_DEVICE std::int64_t step_index(int row_tile, int column_tile) const {
    return tile_index(0, column_tile) * kTileSteps + std::int64_t{row_tile} * steps_in(column_tile);
  }
};

/// A *plane* gives each thread `Count` words in every step. Above four words it is cut into runs of four, so that a
/// warp's 16-byte loads are contiguous.
template <int Count>
struct Plane {
  static constexpr int kStepBytes = kTileThreads * Count * 4;
  static constexpr int kRun = std::min(Count, 4);
  static constexpr int kRuns = Count / kRun;

  WELTER_HOST_DEVICE static Words<Count> read(const std::byte* tile, int step, int thread) {
    Words<Count> words;
    WELTER_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const auto part = load<Words<kRun>>(tile, (step * kRuns + run) * kTileThreads + thread);
      WELTER_UNROLL
      for (int word = 0; word < kRun; ++word) words[run * kRun + word] = part[word];
    }
    return words;
  }

  /// For a tile of one step, that step is returned twice.
  WELTER_HOST_DEVICE static PerStep<Words<Count>> read_tile(const std::byte* tile, int steps, int thread) {
    return {read(tile, 0, thread), read(tile, steps - 1, thread)};
  }

  /// Writes the first `Count` of `words`.
  template <int Given>
  WELTER_HOST_DEVICE static void write(std::byte* tile, int step, int thread, const Words<Given>& words) {
    WELTER_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      Words<kRun> part;
      WELTER_UNROLL
      for (int word = 0; word < kRun; ++word) part[word] = words[run * kRun + word];
      store(tile, (step * kRuns + run) * kTileThreads + thread, part);
    }
  }
};

/// One byte of every weight: its low byte, unless a direct code keeps something else there.
using LowPlane = Plane<kStepQuads>;

/// The bytes of one tile, in global, shared or host memory.
struct TileBytes {
  const std::byte* low = nullptr;
  const std::byte* codes = nullptr;
  const std::byte* tail = nullptr;
  const std::byte* header = nullptr;  ///< Only a code that `HasTileHeaders` has this.
  int steps = kTileSteps;
};

/// One thread's weights of one step.
struct StepWeights {
  QuadWords low;
  QuadWords high;

  /// Two BF16 values of neighbouring columns: the quad's first two for `half` 0, its last two for 1.
  [[nodiscard]] WELTER_HOST_DEVICE Word pair(int quad, int half) const {
    return pick_bytes(low[quad], high[quad], half == 0 ? 0x5140 : 0x7362);
  }
  [[nodiscard]] WELTER_HOST_DEVICE std::uint16_t weight(int quad, int index) const {
    return static_cast<std::uint16_t>(pair(quad, index / 2) >> 16 * (index % 2));
  }
};

}  // namespace welter::layout
