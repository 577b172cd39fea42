// What the host hands to a fused kernel, and the limits that both sides must agree on.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "weights/cuda/gemm/widths.hpp"
#include "weights/layout/sections.hpp"
#include "welter/product.hpp"

namespace welter::cuda {

inline constexpr int kMaxStages = 8;
inline constexpr int kMaxActivationStages = 16;
inline constexpr int kMaxSplit = 8;  // The largest cluster that every Hopper GPU runs.

/// The bytes of one token's activations in one step.
inline constexpr int kTokenStepBytes = layout::kStepColumns * sizeof(Bf16);

/// What one thread copies at once.
inline constexpr int kChunkBytes = 16;
inline constexpr int kChunkColumns = kChunkBytes / sizeof(Bf16);

inline constexpr int kTilePaletteBytes = layout::kTileRows * sizeof(simt::RowPalette);

constexpr int block_threads(const Schedule& schedule) {
  // The loaders are a whole warpgroup, so that they can hand their registers to the consumers.
  return (schedule.tile_rows / layout::kTileRows + (schedule.kernel == Kernel::wgmma ? 1 : 0)) * layout::kTileThreads;
}

template <class Count>
constexpr Count output_width(Count rows, Epilogue epilogue) {
  return epilogue == Epilogue::swiglu ? rows / 2 : rows;
}

struct Output {
  Bf16* y = nullptr;
  std::int64_t stride = 0;
  const Bf16* bias = nullptr;
  Epilogue epilogue = Epilogue::none;
  int box_tokens = 0;  ///< What the copy engine stores at once, or 0 where it cannot address the output.
};

/// The experts of a grouped product. A plain product is one group of all rows, with no `token_ends`.
struct Groups {
  const std::int32_t* token_ends = nullptr;
  const std::int32_t* sources = nullptr;
  int source_tokens = 0;
  int count = 1;
  int rows = 0;
  bool is_settled = false;

  /// The token of x for a token of y.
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
  std::uint32_t multiplier_;  // Its 33rd bit is always set.
};

/// How the output is cut into *items*: a block's rows (a pair's, with multicast) by a tile of tokens.
struct Partition {
  int consumers = 1;
  int split = 1;
  int part_steps = 0;  ///< Of each part of a split but the last.
  int sharers = 1;     ///< Blocks that share each load of activations.
  int row_blocks = 0;
  int token_tiles = 0;  ///< With groups, an upper bound.
  int band_tiles = 1;   ///< Items run through *bands* of this many token tiles, whose activations stay in L2.
  Divisor by_band_items;
  Divisor by_band_tiles;
  Divisor by_last_band_tiles;
  Divisor by_column_tiles;

  /// A *gang* of clusters takes that many items of the same rows at once, so that their weights are read from memory
  /// once. Such a row of items is a *job*. Only Stream-K needs gangs: otherwise neighbours keep in step anyway.
  int gang_clusters = 1;
  int gangs = 0;

  /// Gangs take the first `whole_jobs` in turn. The rest, if any, are Stream-K's: one run of column tiles, of which
  /// each gang takes an even *share*.
  int whole_jobs = 0;
  int share_tiles = 0;
  int longer_shares = 0;  ///< The first this many shares have one tile more.
  /// No share is shorter than a job, so a block can start from its predecessor's accumulator without waiting for it.
  /// The additions are then in the order that they would have with no cut.
  bool chained = false;

  /// The first step of a part of a split. This is how cuBLAS cuts, except that no part is left without a tile.
  [[nodiscard]] constexpr int part_start(int part, int column_tiles) const {
    return std::min(part * part_steps, (column_tiles - split + part) * layout::kTileSteps);
  }
  [[nodiscard]] constexpr int share_start(int gang) const {
    return gang * share_tiles + (gang < longer_shares ? gang : longer_shares);
  }
  [[nodiscard]] constexpr int blocks_per_item() const { return split * sharers; }
  [[nodiscard]] constexpr int items() const { return row_blocks * token_tiles; }
  [[nodiscard]] constexpr int clusters() const { return gangs * gang_clusters; }

  /// Under PDL, blocks start wherever there is room first, so they crowd the SMs that the previous kernel left idle,
  /// and finish last. Where this many on each SM are enough, a block asks for so much memory that no more fit. 0 is no
  /// limit.
  [[nodiscard]] constexpr int most_blocks_on_an_sm(int multiprocessors) const {
    const int cluster = blocks_per_item();
    // Larger clusters leave some SMs unusable, since each must fit into one group of about 16.
    const int usable = cluster <= 2 ? multiprocessors : multiprocessors * 3 / 4;
    if (consumers > 1 && cluster <= 4 && clusters() <= usable / cluster) return 1;
    return clusters() <= 2 * usable / cluster ? 2 : 0;
  }
};

/// Offsets into a block's shared memory. Barriers come first, then the code table, then the two rings.
struct SharedPlan {
  static constexpr int kTable = 1024;

  int stages = 0;
  int activation_stages = 0;
  int activations = 0;
  int weights = 0;
  int stage_bytes = 0;  ///< Of weights.
  int slot_bytes = 0;   ///< One consumer's share of that.
  int total_bytes = 0;
};

struct FusedArguments {
  layout::Sections matrix;
  const Bf16* x = nullptr;
  std::int64_t x_stride = 0;
  int tokens = 0;
  Output output;
  Groups groups;
  Partition partition;
  SharedPlan shared;
  /// The workspace, where blocks leave partials for each other. A warp's flag holds `nonce` while its partial waits.
  /// The nonce is new for each launch, so the workspace needs no clearing; see docs/kernels.md.
  float* partials = nullptr;
  std::uint64_t* flags = nullptr;
  std::uint64_t nonce = 0;
};

}  // namespace welter::cuda
