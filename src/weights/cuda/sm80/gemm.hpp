// The fused GEMM for every GPU from sm_80 on, as the host sees it.
#pragma once

#include <bit>

#include "weights/cuda/gemm/arguments.hpp"

namespace welter::cuda::sm80 {

inline constexpr int kWidestTile = 64;

constexpr bool has_width(int tokens) {
  return tokens >= kMinTileTokens && tokens <= kWidestTile && std::has_single_bit(static_cast<unsigned>(tokens));
}

/// There are no producer warps: the consumers do their own copying.
constexpr int block_threads(int consumers) { return consumers * layout::kTileThreads; }

/// Every token of x must start on a 16-byte boundary. It may not be called in a CPU-only build.
void launch_gemm(const GemmArguments& arguments, const Schedule& schedule, const Queue& queue);

}  // namespace welter::cuda::sm80
