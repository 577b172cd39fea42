// The tiles that the mma.sync kernel is compiled for, and how its warps share one.
#pragma once

#include <bit>

#include "weights/cuda/gemm/arguments.hpp"

namespace welter::cuda::sm80 {

inline constexpr int kWidestMmaTile = 256;

/// Every width is one more kernel to compile, so only `palette` and `huffman`, which serve models, have many.
template <class Code>
constexpr bool has_mma_tile(int tokens) {
  if (tokens > kWidestMmaTile) return false;
  if (!Code::kRanked)
    return tokens >= kMinTileTokens && tokens <= (Code::kHasTails ? 64 : 128) &&
           std::has_single_bit(static_cast<unsigned>(tokens));
  return tokens == kMinTileTokens || (tokens > 0 && tokens % (tokens <= 128 ? 16 : 64) == 0);
}

/// A block's shared memory holds its place in the work, then any table from this offset, and then the rings.
inline constexpr int kTableOffset = 128;

struct MmaTile {
  Layout layout;
  int tokens;

  [[nodiscard]] constexpr bool has_table() const { return layout == Layout::huffman; }

  /// A warp multiplies all of the tile's tokens by one or two strips of 16 rows. With two, each activation that it
  /// reads from shared memory serves twice. The narrowest tiles gain more from twice the warps, and the accumulators of
  /// the widest fill the registers with one.
  [[nodiscard]] constexpr int warp_strips() const { return tokens > (has_table() ? 16 : 32) && tokens <= 128 ? 2 : 1; }
  [[nodiscard]] constexpr int consumer_threads() const { return layout::kTileThreads / warp_strips(); }

  /// The threads of this many consumers copy the activations, so that each one's share is known when the kernel is
  /// compiled. A block of fewer rows has those threads all the same.
  [[nodiscard]] constexpr int copying_consumers() const {
    return is_wide(tokens) ? most_consumers() : tokens > 32 ? 2 : 1;
  }
  [[nodiscard]] constexpr int most_consumers() const { return tokens > 128 ? 2 : kMaxConsumers; }
  [[nodiscard]] constexpr int running_consumers(int consumers) const {
    return std::max(consumers, copying_consumers());
  }

  /// The narrowest tiles need the most bytes in flight. Wider ones, and those that hold a table, gain more from a
  /// second block on the SM, and a step of the widest outlasts a trip to memory.
  [[nodiscard]] constexpr int stages() const {
    if (tokens > 32 || has_table()) return 1;
    return layout == Layout::palette && tokens <= 16 ? 3 : 2;
  }

  /// The most registers that a thread may have.
  [[nodiscard]] constexpr int registers() const { return tokens <= 32 && warp_strips() == 1 ? 128 : 255; }

  [[nodiscard]] constexpr bool is_short_of_registers() const { return warp_strips() * tokens > 192; }

  /// How many fragments of other blocks' sums a thread loads at once. They take up to half of its registers.
  [[nodiscard]] constexpr int batch_fragments() const {
    const int own = warp_strips() * tokens / 8;
    return own > 24 ? own / 2 : own * std::min((registers() + 1) / 8 / own, 8);
  }
};

/// Every token of x must start on a 16-byte boundary. It may not be called in a CPU-only build.
void launch_gemm(const GemmArguments& arguments, const Schedule& schedule, const Queue& queue);

}  // namespace welter::cuda::sm80
