// The tiles that the mma.sync kernel is compiled for, and how its warps share one.
#pragma once

#include <bit>

#include "weights/cuda/gemm/arguments.hpp"

namespace welter::cuda::sm80 {

inline constexpr int kWidestMmaTile = 256;

/// A block keeps its place in the work in this many bytes, at the end of its shared memory.
inline constexpr int kStowedBytes = 48;

/// Every width is one more kernel to compile, so only `palette` and `huffman`, which serve models, have many.
template <class Code>
constexpr bool has_mma_tile(int tokens) {
  if (tokens > kWidestMmaTile) return false;
  if (!Code::kRanked)
    return tokens >= kMinTileTokens && tokens <= (Code::kHasTails ? 64 : 128) &&
           std::has_single_bit(static_cast<unsigned>(tokens));
  return tokens == kMinTileTokens || (tokens > 0 && tokens % (tokens <= 128 ? 16 : 64) == 0);
}

struct MmaTile {
  int tokens;

  /// A warp multiplies all of the tile's tokens by one or two strips of 16 rows. With two, each activation that it
  /// reads from shared memory serves twice. The narrowest tiles gain more from twice the warps, and the accumulators of
  /// the widest fill the registers with one.
  [[nodiscard]] constexpr int warp_strips() const { return tokens > 16 && tokens <= 128 ? 2 : 1; }
  [[nodiscard]] constexpr int consumer_threads() const { return layout::kTileThreads / warp_strips(); }

  [[nodiscard]] constexpr int fewest_consumers() const { return is_wide(tokens) ? 2 : 1; }
  [[nodiscard]] constexpr int most_consumers() const { return tokens > 128 ? 2 : kMaxConsumers; }

  /// An SM keeps more bytes in flight by holding more blocks. A step of the widest tiles outlasts a trip to memory.
  [[nodiscard]] constexpr int most_stages() const { return tokens > 96 ? 1 : 2; }

  /// The most registers that a thread may have. Where each block holds a table, few blocks fit on an SM anyway.
  [[nodiscard]] constexpr int registers(bool has_table) const {
    return tokens <= 16 ? 128 : tokens <= 32 && !has_table ? 168 : 255;
  }
};

/// Every token of x must start on a 16-byte boundary. It may not be called in a CPU-only build.
void launch_gemm(const GemmArguments& arguments, const Schedule& schedule, const Queue& queue);

}  // namespace welter::cuda::sm80
