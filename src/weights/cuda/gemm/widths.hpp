// The widths of tile that the fused kernels are compiled for, and the registers that each needs.
#pragma once

#include <bit>

#include "weights/layout/codes.hpp"

namespace welter::cuda {

/// A *consumer* is the warpgroup of 128 threads that multiplies one row of tiles.
inline constexpr int kMaxConsumers = 4;

inline constexpr int kMinTileTokens = 8;
inline constexpr int kMaxMmaTokens = 64;
inline constexpr int kMaxWgmmaTokens = 320;
/// The most tokens of one `wgmma`, and of one box of the copy engine. A wider tile takes two of each.
inline constexpr int kMaxInstructionTokens = 256;

constexpr bool has_mma_width(int tokens) {
  return tokens >= kMinTileTokens && tokens <= kMaxMmaTokens && std::has_single_bit(static_cast<unsigned>(tokens));
}

/// A *wide* tile is bound by arithmetic or by L2 rather than by memory, so each absent token costs time.
constexpr bool is_wide(int tile_tokens) { return tile_tokens > 64; }

constexpr int box_tokens(int tile_tokens) {
  return tile_tokens > kMaxInstructionTokens ? tile_tokens / 2 : tile_tokens;
}

/// The kernel for experts has few widths. Its wide tile multiplies no more tokens than it holds, in steps.
inline constexpr int kWideExpertTokens = 256;
inline constexpr int kExpertWidthStep = 32;
constexpr bool has_expert_width(int tokens) {
  return tokens == 16 || tokens == 32 || tokens == 64 || tokens == kWideExpertTokens;
}

/// The threads that gather an expert's tokens: two of the loaders' warps, or one more warpgroup.
constexpr int gathering_threads(int tile_tokens) { return is_wide(tile_tokens) ? 128 : 64; }

/// Every width is a kernel to compile, so only the codes that serve models have many.
struct WgmmaWidths {
  int step;
  int most;
  int most_for_three_consumers;

  template <layout::LayoutCode Code>
  static constexpr WgmmaWidths of() {
    if (!Code::kRanked) return {64, 256, 128};
    return {Code::kHasTable ? 16 : 8, kMaxWgmmaTokens, 176};
  }

  [[nodiscard]] constexpr bool has(int tokens) const {
    if (tokens <= 32) return has_mma_width(tokens);
    const bool is_fine = tokens > 128 && tokens < kMaxInstructionTokens;
    return tokens <= most && tokens % step == 0 && (is_fine || tokens % 16 == 0);
  }

  /// The narrowest tile that holds this many tokens, or else the widest.
  [[nodiscard]] constexpr int fitting(std::int64_t tokens) const {
    int width = kMinTileTokens;
    while (width < most && (width < tokens || !has(width))) width += kMinTileTokens;
    return width;
  }

  [[nodiscard]] constexpr int most_consumers(int tokens) const {
    return !is_wide(tokens) ? kMaxConsumers : tokens <= most_for_three_consumers ? 3 : 2;
  }

  /// What each thread starts with.
  [[nodiscard]] constexpr int registers(int tokens) const {
    return tokens <= 32 ? 80 : !is_wide(tokens) ? 96 : tokens <= most_for_three_consumers ? 128 : 168;
  }
};

inline constexpr int kLoaderRegisters = 40;

/// What the loaders give up, shared among as many consumers as a block can have, in the hardware's units of 8.
constexpr int consumer_registers(WgmmaWidths widths, int tile_tokens) {
  const int start = widths.registers(tile_tokens);
  return start + (start - kLoaderRegisters) / widths.most_consumers(tile_tokens) / 8 * 8;
}

inline WgmmaWidths wgmma_widths(Layout layout) {
  return layout::with_code(layout, [](auto code) { return WgmmaWidths::of<decltype(code)>(); });
}

}  // namespace welter::cuda
