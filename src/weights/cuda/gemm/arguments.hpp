// What the host hands to a fused kernel, and the limits that both sides must agree on.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "weights/cuda/gemm/tile_widths.hpp"
#include "weights/layout/codes.hpp"
#include "weights/layout/sections.hpp"
#include "welter/product.hpp"

namespace welter::cuda {

inline constexpr int kMaxStages = 8;
inline constexpr int kMaxActivationStages = 16;
inline constexpr int kMaxSplit = 8;  // This is the largest cluster that every Hopper GPU runs.

/// The bytes of one token's activations in one step.
inline constexpr int kTokenStepBytes = layout::kStepColumns * sizeof(Bf16);

/// One thread copies this many bytes with one instruction.
inline constexpr int kChunkBytes = 16;
inline constexpr int kChunkColumns = kChunkBytes / sizeof(Bf16);

inline constexpr int kTilePaletteBytes = layout::kTileRows * sizeof(simt::RowPalette);

template <class Count>
constexpr Count output_width(Count rows, Epilogue epilogue) {
  return is_gated(epilogue) ? rows / 2 : rows;
}

/// Whether the epilogue follows the rounding of an engine's own kernel. Only a few of Hopper's kernels have code for
/// that, since it would change how the others' main loops compile.
constexpr bool follows_engine(Epilogue epilogue) { return is_gated(epilogue) && epilogue != Epilogue::swiglu; }

struct Output {
  Bf16* y = nullptr;
  std::int64_t stride = 0;
  const Bf16* bias = nullptr;
  Epilogue epilogue = Epilogue::none;
  int box_tokens = 0;  ///< The tokens in one TMA store, or 0 if TMA cannot address the output.
};

/// The groups of a grouped GEMM, one for each expert. A plain product is one group of all rows, with no `token_ends`.
struct Groups {
  const std::int32_t* token_ends = nullptr;
  const std::int32_t* sources = nullptr;
  int source_tokens = 0;
  int count = 1;
  int rows = 0;
  bool is_settled = false;

  /// Returns the token of x from which a token of y is computed.
  [[nodiscard]] constexpr unsigned source_of(int token) const {
    return sources == nullptr ? token : std::min<unsigned>(sources[token], source_tokens - 1);
  }
};

/// Divides by multiplying, since a division takes a warp some 200 cycles. Dividends are below 2³¹.
class Divisor {
 public:
  constexpr Divisor() : Divisor(1) {}
  constexpr explicit Divisor(int value)
      : shift_(std::bit_width(static_cast<unsigned>(value - 1))),
        multiplier_(static_cast<std::uint32_t>((std::uint64_t{1} << (32 + shift_)) / value + 1)) {}

  [[nodiscard]] constexpr int divide(unsigned dividend) const {
    return static_cast<int>((static_cast<unsigned>(std::uint64_t{dividend} * multiplier_ >> 32) + dividend) >> shift_);
  }

 private:
  unsigned shift_;
  std::uint32_t multiplier_;  // The multiplier has 33 bits. The top one is always set, and is not stored.
};

/// How a product is divided among thread blocks. The output is cut into *work items*, each of which is one tile of
/// tokens by the rows of one block, or of a pair of blocks with multicast.
struct Partition {
  int consumers = 1;
  int split = 1;
  int part_steps = 0;        ///< The steps in each part of a split-K. The last part may have fewer.
  int multicast_blocks = 1;  ///< The blocks that receive each load of activations.
  /// True if the parts of a split-K are added up within a hardware cluster, and false if through the workspace.
  bool splits_in_cluster = false;
  int row_blocks = 0;
  int token_tiles = 0;  ///< In a grouped GEMM this is only an upper bound.
  /// Work items are ordered in *bands* of this many token tiles, so that the activations in use stay in L2.
  int band_tiles = 1;
  Divisor by_band_items;
  Divisor by_band_tiles;
  Divisor by_last_band_tiles;
  Divisor by_column_tiles;

  /// A *cohort* of clusters multiplies the same weights by different tiles of tokens at the same time, so that the
  /// weights are read from memory once. The work items that it takes together are a *work unit*. Only Stream-K needs
  /// cohorts of more than one cluster, since otherwise neighbouring blocks keep in step by themselves.
  int cohort_clusters = 1;
  int cohorts = 0;

  /// The cohorts take this many work units whole, in turn. Stream-K lays the column tiles of all other units end to
  /// end, and gives each cohort one *range* of them.
  int whole_units = 0;
  int range_tiles = 0;
  int longer_ranges = 0;  ///< This many ranges, at the start, have one tile more.
  /// True if no range is shorter than a work unit. A block can then start from the accumulator of the block before it
  /// without waiting, and the additions happen in the same order as if the unit were not cut.
  bool chained = false;

  /// Returns the first step of a part of a split-K. This is where cuBLAS cuts, except that every part gets a tile.
  [[nodiscard]] constexpr int part_start(int part, int column_tiles) const {
    return std::min(part * part_steps, (column_tiles - split + part) * layout::kTileSteps);
  }
  [[nodiscard]] constexpr int range_start(int cohort) const {
    return cohort * range_tiles + (cohort < longer_ranges ? cohort : longer_ranges);
  }
  [[nodiscard]] constexpr int blocks_per_item() const { return split * multicast_blocks; }
  /// The blocks that the hardware must place together.
  [[nodiscard]] constexpr int cluster_blocks() const { return splits_in_cluster ? split : multicast_blocks; }
  [[nodiscard]] constexpr int items() const { return row_blocks * token_tiles; }
  [[nodiscard]] constexpr int clusters() const { return cohorts * cohort_clusters; }
  [[nodiscard]] constexpr std::int64_t blocks() const { return std::int64_t{clusters()} * blocks_per_item(); }

  /// Under PDL, blocks start wherever there is room first, so they crowd onto the SMs that the previous kernel left
  /// idle, and finish late. To prevent that, a block asks for so much shared memory that only this many fit on an SM.
  /// Returns 0 if the launch has too many blocks for such a limit.
  [[nodiscard]] constexpr int most_blocks_on_an_sm(int multiprocessors) const {
    const int cluster = cluster_blocks();
    // Larger clusters leave some SMs unusable, since each cluster must fit into one GPC of about 16 SMs.
    const int usable = cluster <= 2 ? multiprocessors : multiprocessors * 3 / 4;
    if (consumers > 1 && cluster <= 4 && blocks() <= usable) return 1;
    return blocks() <= 2 * usable ? 2 : 0;
  }
};

/// Offsets into a block's shared memory. Barriers come first, then the code table, then the two rings.
struct SharedOffsets {
  static constexpr int kTable = 1024;

  int stages = 0;
  int activation_stages = 0;
  int activations = 0;
  int weights = 0;
  int stage_bytes = 0;     ///< The size of one stage of the ring of weights.
  int consumer_bytes = 0;  ///< The part of such a stage that belongs to one consumer.
  int total_bytes = 0;
};

struct GemmArguments {
  layout::Sections matrix;
  const Bf16* x = nullptr;
  std::int64_t x_stride = 0;
  int tokens = 0;
  Output output;
  Groups groups;
  Partition partition;
  SharedOffsets shared;
  /// These two lie in the workspace, where blocks leave partial sums for each other. A warp's flag holds `nonce` while
  /// its partial sum is waiting. The nonce is new for each launch, so the workspace needs no clearing; see
  /// docs/internals/kernels.md.
  float* partials = nullptr;
  std::uint64_t* flags = nullptr;
  std::uint64_t nonce = 0;
  const float* scales = nullptr;  ///< `Routing::scales`, in a grouped GEMM.
};

}  // namespace welter::cuda
