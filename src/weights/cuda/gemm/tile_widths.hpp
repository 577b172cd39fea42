// The tile of a fused GEMM: how many tokens and rows it may have, and how the host picks the kernel for its width.
#pragma once

#include <type_traits>

namespace welter::cuda {

/// A *consumer* is a warpgroup of 128 threads that multiplies one row of weight tiles.
inline constexpr int kMaxConsumers = 4;

/// A tile's width in tokens is a multiple of the minimum. Each kernel is compiled for only some of those widths.
inline constexpr int kMinTileTokens = 8;
inline constexpr int kMaxTileTokens = 320;

/// A *wide* tile is bound by arithmetic or by L2 and not by memory, so each unused token in it costs time.
constexpr bool is_wide(int tile_tokens) { return tile_tokens > 64; }

/// The wide tile of a grouped GEMM. It multiplies only as many tokens as its expert has, rounded up to the step.
inline constexpr int kWideExpertTokens = 256;
inline constexpr int kExpertWidthStep = 32;

template <auto Has>
constexpr bool has_narrower(int tokens) {
  return tokens > kMinTileTokens && (Has(tokens - kMinTileTokens) || has_narrower<Has>(tokens - kMinTileTokens));
}

/// Calls `visitor` with `tile_tokens` as a constant. It must be one of the widths for which `Has` holds.
template <int Most, auto Has, class Visitor>
auto with_tile_tokens(int tile_tokens, const Visitor& visitor) {
  if constexpr (!Has(Most)) {
    return with_tile_tokens<Most - kMinTileTokens, Has>(tile_tokens, visitor);
  } else {
    if constexpr (has_narrower<Has>(Most)) {
      if (tile_tokens < Most) return with_tile_tokens<Most - kMinTileTokens, Has>(tile_tokens, visitor);
    }
    return visitor(std::integral_constant<int, Most>{});
  }
}

}  // namespace welter::cuda
