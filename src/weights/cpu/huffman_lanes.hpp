// `HuffmanCode::Reader` for a strip's lanes side by side.
#pragma once

#include <array>

#include "base/simd/vector.hpp"
#include "weights/layout/codes.hpp"
#include "weights/layout/sections.hpp"

namespace welter::cpu {

/// Turns the codewords of a strip that is not verbatim into `palette`'s codes.
template <class Simd>
class HuffmanLanes {
 public:
  WELTER_SIMD static void transcode(const layout::TileBytes& tile, int strip, const layout::DecodeTable& table,
                                    std::byte* palette_codes) {
    const auto entry = simt::load<layout::StripEntry>(tile.tail, strip);
    const auto distances = simt::load<layout::PoolDistances>(tile.tail + layout::kDirectoryBytes, strip);
    Lanes pool_bits;
    for (int lane = 0; lane < simt::kLanes; ++lane) {
      pool_bits[lane] = 32 * entry.start_word() - distances.bits_through(lane, entry.pool_floor());
    }
    for (std::ptrdiff_t step = 0; step < tile.steps; ++step) {
      const std::ptrdiff_t first_thread = step * layout::kTileThreads + std::ptrdiff_t{strip} * simt::kLanes;
      transcode_step(tile.codes + first_thread * sizeof(simt::Words<layout::HuffmanCode::kWords>), tile.tail, table,
                     pool_bits, step == 1, palette_codes + first_thread * sizeof(simt::Words<kPairs>));
    }
  }

 private:
  using Words = typename Simd::Words;
  using Lanes = std::array<simt::Word, simt::kLanes>;

  static constexpr int kPairs = layout::PaletteCode::kWords;
  static constexpr int kWidth = sizeof(Words) / sizeof(simt::Word);
  static constexpr int kVectors = simt::kLanes / kWidth;

  /// The next 96 bits of each lane's stream.
  struct Window {
    Words first, second, third;
  };

  WELTER_SIMD static Words load(const Lanes& lanes, int vector) {
    return simd::load_vector<Words>(&lanes[vector * kWidth]);
  }

  /// `shift` is below 32.
  WELTER_SIMD static Words funnel_shift(Words low, Words high, Words shift) {
    return low >> shift | high << 1 << (shift ^ 31);
  }

  WELTER_SIMD static Window open_window(Words first, const std::byte* tail, Words origin, bool backwards) {
    const Words offset = ((origin >> 5) - (backwards ? 2 : 0)) << 2;
    const Words middle = Simd::gather(tail + sizeof(simt::Word), offset);
    Words lower = funnel_shift(Simd::gather(tail, offset), middle, origin & 31);
    Words upper = funnel_shift(middle, Simd::gather(tail + 2 * sizeof(simt::Word), offset), origin & 31);
    if (!backwards) return {first, lower, upper};
    simt::reverse_bits(lower);
    simt::reverse_bits(upper);
    return {first, upper, lower};
  }

  /// Returns the ranks of two quads.
  WELTER_SIMD static Words read_pair(Window& window, const layout::DecodeTable& table) {
    const Words entry = Simd::gather(table.entries, window.first << 2 & table.offset_mask);
    const Words next_entry = Simd::gather(table.entries, window.first << 2 >> (entry & 31) & table.offset_mask);
    const Words length = (entry + next_entry) & 31;
    window = {funnel_shift(window.first, window.second, length), funnel_shift(window.second, window.third, length),
              window.third >> length};
    return entry >> 16 | (next_entry & 0xffff0000);
  }

  WELTER_SIMD static void transcode_step(const std::byte* codes, const std::byte* tail,
                                         const layout::DecodeTable& table, const Lanes& pool_bits, bool backwards,
                                         std::byte* palette_codes) {
    Lanes signs;
    Lanes first_bits;
    for (int lane = 0; lane < simt::kLanes; ++lane) {
      signs[lane] = simt::load<simt::Word>(codes, 2 * lane);
      first_bits[lane] = simt::load<simt::Word>(codes, 2 * lane + 1);
    }
    Window windows[kVectors];
    WELTER_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      windows[vector] = open_window(load(first_bits, vector), tail, load(pool_bits, vector), backwards);
    }
    std::array<Lanes, kPairs> pairs;
    WELTER_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      WELTER_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const Words sign = load(signs, vector) << 2 * pair;
        simd::store_vector(&pairs[pair][vector * kWidth], read_pair(windows[vector], table) | (sign & simt::kSignBits) |
                                                              (sign << 1 & simt::kSignBits) >> 4);
      }
    }
    for (int lane = 0; lane < simt::kLanes; ++lane) {
      WELTER_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) simt::store(palette_codes, lane * kPairs + pair, pairs[pair][lane]);
    }
  }
};

}  // namespace welter::cpu
