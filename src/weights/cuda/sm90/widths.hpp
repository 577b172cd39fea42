// The tile widths that the Hopper kernels are compiled for, and the registers that each needs.
#pragma once

#include "weights/cuda/gemm/tile_widths.hpp"
#include "weights/layout/codes.hpp"

namespace welter::cuda {

/// One `wgmma`, and one TMA box, holds at most this many tokens. A wider tile takes two of each.
inline constexpr int kMaxInstructionTokens = 256;

constexpr int box_tokens(int tile_tokens) {
  return tile_tokens > kMaxInstructionTokens ? tile_tokens / 2 : tile_tokens;
}

/// A tile of experts that is this wide has room for a third consumer, though not for `huffman`'s registers.
inline constexpr int kMiddleExpertTokens = 128;

/// The kernel for experts is compiled for only a few widths.
constexpr bool has_expert_width(Layout layout, int tokens) {
  if (tokens == kMiddleExpertTokens) return layout == Layout::palette;
  return tokens == 16 || tokens == 32 || tokens == 64 || tokens == kWideExpertTokens;
}

constexpr int most_expert_consumers(int tokens) {
  return !is_wide(tokens) ? kMaxConsumers : tokens == kMiddleExpertTokens ? 3 : 2;
}

/// The threads that gather an expert's tokens: two warps of the producer warpgroup, or for a wide tile one more
/// warpgroup.
constexpr int gathering_threads(int tile_tokens) { return is_wide(tile_tokens) ? 128 : 64; }

/// Every width is one more kernel to compile, so only `palette` and `huffman`, which serve models, have many.
struct WgmmaWidths {
  int step;
  int most;
  int most_for_three_consumers;

  template <layout::LayoutCode Code>
  static constexpr WgmmaWidths of() {
    if (!Code::kRanked) return {64, 256, 128};
    return {Code::kHasTable ? 16 : 8, kMaxTileTokens, 176};
  }

  [[nodiscard]] constexpr bool has(int tokens) const {
    if (tokens <= 32) return tokens == 8 || tokens == 16 || tokens == 32;
    const bool is_fine = tokens > 128 && tokens < kMaxInstructionTokens;
    return tokens <= most && tokens % step == 0 && (is_fine || tokens % 16 == 0);
  }

  [[nodiscard]] constexpr int most_consumers(int tokens) const {
    return !is_wide(tokens) ? kMaxConsumers : tokens <= most_for_three_consumers ? 3 : 2;
  }

  /// The registers that each thread has at launch.
  [[nodiscard]] constexpr int registers(int tokens) const {
    return tokens <= 32 ? 80 : !is_wide(tokens) ? 96 : tokens <= most_for_three_consumers ? 128 : 168;
  }
};

inline constexpr int kLoaderRegisters = 40;

/// A consumer thread's registers, once those that the loaders give up are divided among as many consumers as a block
/// can have. The hardware allocates them in units of 8.
constexpr int consumer_registers(WgmmaWidths widths, int tile_tokens) {
  const int start = widths.registers(tile_tokens);
  return start + (start - kLoaderRegisters) / widths.most_consumers(tile_tokens) / 8 * 8;
}

/// Whether there is a second kernel that rounds as an engine's own kernels do: it has the epilogues that
/// `follows_engine`, and for experts `Routing::scales`.
constexpr bool has_following_kernel(Layout layout) { return layout == Layout::palette; }

inline WgmmaWidths wgmma_widths(Layout layout) {
  return layout::with_code(layout, [](auto code) { return WgmmaWidths::of<decltype(code)>(); });
}

}  // namespace welter::cuda
