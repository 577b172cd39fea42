// Turns a band's tiles, whatever their layout, into plain planes of low and high bytes.
#pragma once

#include <array>
#include <bit>

#include "base/simd/vector.hpp"
#include "weights/cpu/band.hpp"
#include "weights/cpu/huffman_lanes.hpp"
#include "weights/layout/tile_decoder.hpp"

namespace welter::cpu {

inline constexpr int kPairBytes = sizeof(Line);
inline constexpr int kThreadBytes = 16;
inline constexpr int kRunBytes = layout::kTileThreads * kThreadBytes;
inline constexpr int kStepRuns = layout::LowPlane::kRuns;
inline constexpr int kRunLines = kStepLines / kStepRuns;
inline constexpr int kStripPairs = kTilePairs / layout::kStrips;

/// Builds one line of a run from the low and high bytes of its weights.
template <class Simd>
WELTER_SIMD static typename Simd::Floats widen(typename Simd::Words low, typename Simd::Words high, int line) {
  const auto both = line < 2 ? Simd::zip_low_bytes(low, high) : Simd::zip_high_bytes(low, high);
  return reinterpret_cast<typename Simd::Floats>(line % 2 == 0 ? both << 16 : both & 0xffff0000);
}

/// The two bytes of a tile's weights, each in the order of the low plane.
struct Planes {
  const std::byte* low;
  const std::byte* high;
  int steps;
  /// The planes of a later tile, to prefetch while these are used. `high_ahead` is null if that is done already.
  const std::byte* low_ahead;
  const std::byte* high_ahead;
};

template <class Simd, class Code>
class BandReader {
 public:
  using Words = typename Simd::Words;

  WELTER_SIMD explicit BandReader(const Band& band) : band_(band) {}

  /// `row_tile` counts from the band's first. The result is valid until the next call.
  WELTER_SIMD Planes read(int row_tile, int column_tile) {
    layout::TileBytes tile = tile_at(row_tile, column_tile);
    const layout::TileBytes ahead = tile_ahead(row_tile, column_tile);
    if constexpr (std::same_as<Code, layout::DenseCode>) {
      return {tile.low, tile.codes, tile.steps, ahead.low, ahead.codes};
    } else if constexpr (layout::DirectCode<Code>) {  // Such a code runs its own decoder, which is not vectorised.
      for (int step = 0; step < tile.steps; ++step) {
        for (int thread = 0; thread < layout::kTileThreads; ++thread) {
          const layout::StepWeights weights = Code::decode(tile, step, thread);
          layout::LowPlane::write(scratch_.data(), step, thread, weights.low);
          layout::LowPlane::write(high_.data(), step, thread, weights.high);
        }
      }
      return {scratch_.data(), high_.data(), tile.steps, ahead.low, nullptr};
    } else {
      constexpr bool kTranscodes = !std::same_as<Code, layout::PaletteCode>;
      prefetch(ahead.tail, 0);
      if constexpr (kTranscodes) {
        for (int line = 0; line < layout::kTileSteps * Code::CodePlane::kStepBytes; line += kPairBytes) {
          prefetch(ahead.codes, line);
          prefetch(ahead.tail, line / 2);
        }
        transcode(tile, band_.matrix->table, scratch_.data());
        tile.codes = scratch_.data();
      }
      for (int strip = 0; strip < layout::kStrips; ++strip) {
        constexpr int kStripCodeBytes = layout::kTileSteps * Code::CodePlane::kStepBytes / layout::kStrips;
        for (int line = 0; line < kStripCodeBytes && !kTranscodes; line += kPairBytes) {
          prefetch(ahead.codes, strip * kStripCodeBytes + line);
        }
        expand_strip(tile, palettes_of(row_tile), strip);
      }
      return {tile.low, high_.data(), tile.steps, ahead.low, nullptr};
    }
  }

  [[nodiscard]] WELTER_SIMD layout::TileBytes tile_at(int row_tile, int column_tile) const {
    return band_.matrix->template tile<Code>(band_.first_row_tile + row_tile, column_tile);
  }

  [[nodiscard]] WELTER_SIMD layout::TileBytes tile_ahead(int row_tile, int column_tile) const {
    const layout::Sections& matrix = *band_.matrix;
    const int later = row_tile + kTilesAhead;
    const int last_column = matrix.geometry.column_tiles() - 1;
    return matrix.tile<Code>(band_.first_row_tile + later % band_.row_tiles,
                             std::min(column_tile + later / band_.row_tiles, last_column));
  }

  [[nodiscard]] WELTER_SIMD const std::byte* palettes_of(int row_tile) const {
    return band_.matrix->palettes + std::ptrdiff_t{band_.first_row_tile + row_tile} * kTilePairs * kThreadBytes;
  }

  /// A vector's worth of a step's high bytes.
  struct Runs {
    Words at[kStepRuns];
  };

  /// `PaletteCode::Reader` and `RankedQuads::high_bytes`, for a vector of threads of one pair of rows.
  WELTER_SIMD static Runs expand(const std::byte* codes, const std::byte* palettes) {
    constexpr simt::Word kRankBits = 0x07070707;
    // The second row's ranks are a word's upper half, and its palette starts 8 bytes later.
    constexpr simt::Word kSecondRow = 0x08080000;
    const Words palette = Simd::repeat(palettes);
    const auto code = simd::load_vector<Words>(codes);
    const Words even = Simd::look_up(palette, (code & kRankBits) | kSecondRow);
    const Words odd = Simd::look_up(palette, (code >> 4 & kRankBits) | kSecondRow);
    return {{Simd::zip_low_bytes(even, odd) | (Simd::zip_low_words(code, code << 4) & simt::kSignBits),
             Simd::zip_high_bytes(even, odd) | (Simd::zip_high_words(code, code << 4) & simt::kSignBits)}};
  }

  /// Fills in one strip of a plane of high bytes, from a tile with `palette`'s codes, and returns the plane.
  WELTER_SIMD const std::byte* expand_strip(const layout::TileBytes& tile, const std::byte* palettes, int strip) {
    constexpr std::ptrdiff_t kStripBytes = kRunBytes / layout::kStrips;
    for (std::ptrdiff_t step = 0; step < tile.steps; ++step) {
      for (std::ptrdiff_t offset = strip * kStripBytes; offset < (strip + 1) * kStripBytes; offset += kVectorBytes) {
        const Runs runs = expand(tile.codes + step * kRunBytes + offset, palettes + offset / kPairBytes * kThreadBytes);
        std::byte* first_run = &high_[step * kStepRuns * kRunBytes + offset];
        simd::store_vector(first_run, runs.at[0]);
        simd::store_vector(first_run + kRunBytes, runs.at[1]);
      }
    }
    correct_strip(tile, strip, high_.data());
    return high_.data();
  }

 private:
  static constexpr int kVectorBytes = sizeof(Words);
  static constexpr int kTilesAhead = 2;

  /// Turns a tile's codewords into `palette`'s codes, which go with the same palettes and tail.
  WELTER_SIMD static void transcode(const layout::TileBytes& tile, const layout::DecodeTable& table, std::byte* codes) {
    for (int strip = 0; strip < layout::kStrips; ++strip) {
      if constexpr (Simd::kHasGather && std::same_as<Code, layout::HuffmanCode>) {
        if (!simt::load<layout::StripEntry>(tile.tail, strip).is_verbatim()) {
          HuffmanLanes<Simd>::transcode(tile, strip, table, codes);
          continue;
        }
      }
      for (int thread = strip * simt::kLanes; thread < (strip + 1) * simt::kLanes; ++thread) {
        layout::TileDecoder<Code> decoder(tile, thread, {}, table);
        decoder.template transcode<layout::PaletteCode>(codes);
      }
    }
  }

  /// Applies a strip's patches, or replaces what was expanded if the strip is verbatim.
  WELTER_SIMD static void correct_strip(const layout::TileBytes& tile, int strip, std::byte* high) {
    const auto entry = simt::load<layout::StripEntry>(tile.tail, strip);
    const int first_thread = strip * simt::kLanes;
    if (entry.is_verbatim()) [[unlikely]] {
      for (int thread = first_thread; thread < first_thread + simt::kLanes; ++thread) {
        layout::TileDecoder<layout::PaletteCode> decoder(tile, thread, {}, {});
        decoder.template transcode<layout::DenseCode>(high);
      }
      return;
    }
    const int rounds = entry.patch_rounds(0) + entry.patch_rounds(1);
    int next_patch = entry.first_patch();
    for (int round = 0; round < rounds; ++round) {
      const int step = round < entry.patch_rounds(0) ? 0 : 1;
      for (auto lanes = simt::load<simt::Word>(tile.tail, entry.start_word() + round); lanes != 0; lanes &= lanes - 1) {
        const auto patch = simt::load<layout::Patch>(tile.tail, next_patch++);
        constexpr int kRunWords = layout::LowPlane::kRun;
        const int run = step * kStepRuns + patch.quad() / kRunWords;
        const int thread = first_thread + std::countr_zero(lanes);
        const int word = (run * layout::kTileThreads + thread) * kRunWords + patch.quad() % kRunWords;
        high[word * sizeof(simt::Word) + patch.weight()] = static_cast<std::byte>(patch.high_byte());
      }
    }
  }

  Band band_;
  alignas(Line) std::array<std::byte, layout::kTileSteps * layout::LowPlane::kStepBytes> high_;
  alignas(Line) std::array<std::byte, layout::kTileSteps * layout::LowPlane::kStepBytes> scratch_;
};

/// Gives `Kernel` a `run` for any layout, from its `run_code` for each. A lambda could not carry WELTER_SIMD.
template <class Kernel>
struct ForEveryLayout {
  template <class Argument>
  [[gnu::flatten]] WELTER_SIMD static void run(const Band& band, Argument argument) {
    run_one_of(layout::Codes{}, band, argument);
  }

 private:
  template <class... Code, class Argument>
  WELTER_SIMD static void run_one_of(layout::CodeList<Code...> /*codes*/, const Band& band, Argument argument) {
    ((band.matrix->layout == Code::kLayout ? Kernel::template run_code<Code>(band, argument) : void()), ...);
  }
};

}  // namespace welter::cpu
