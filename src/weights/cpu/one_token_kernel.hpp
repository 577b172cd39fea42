// The CPU product of one token, which is bound by memory. Codes are expanded in registers as they are multiplied, so
// that prefetches go out at an even pace. Every sum is in the order of `ProductKernel`'s.
#pragma once

#include "weights/cpu/band_reader.hpp"

namespace welter::cpu {

template <class Simd, class Code>
class OneTokenKernel {
 public:
  static constexpr bool kApplies = Code::kLayout == Layout::dense || Code::kLayout == Layout::palette;

  WELTER_SIMD static void run(const Band& band, const BandProduct& product) {
    Reader reader(band);
    for (std::ptrdiff_t column_tile = 0; column_tile < band.matrix->geometry.column_tiles(); ++column_tile) {
      for (std::ptrdiff_t row_tile = 0; row_tile < band.row_tiles; ++row_tile) {
        const Operands operands{reader.tile_at(row_tile, column_tile), reader.tile_ahead(row_tile, column_tile),
                                reader.palettes_of(row_tile), product.activations + column_tile * kTileLines,
                                product.accumulators + row_tile * kTilePairs};
        if constexpr (Code::kRanked) prefetch(operands.ahead.tail, 0);
        for (int strip = 0; strip < layout::kStrips; ++strip) {
          if constexpr (!Code::kRanked) {
            accumulate<false>(operands, strip, operands.tile.codes);
          } else if (simt::load<layout::StripEntry>(operands.tile.tail, strip).needs_correction()) {
            accumulate<false>(operands, strip, reader.expand_strip(operands.tile, operands.palettes, strip));
          } else {
            accumulate<true>(operands, strip, operands.tile.codes);
          }
        }
      }
    }
  }

 private:
  using Reader = BandReader<Simd, Code>;
  using Words = typename Simd::Words;
  using Floats = typename Simd::Floats;

  struct Operands {
    layout::TileBytes tile;
    layout::TileBytes ahead;
    const std::byte* palettes;
    const Line* activations;
    Line* accumulators;
  };

  /// `high` is a plane of codes if `IsCoded`, and else of high bytes.
  template <bool IsCoded>
  WELTER_SIMD static void accumulate(const Operands operands, int strip, const std::byte* high) {
    constexpr int kCodeRuns = Code::CodePlane::kRuns;
    for (std::ptrdiff_t step = 0; step < operands.tile.steps; ++step) {
      for (std::ptrdiff_t pair = 0; pair < kStripPairs; ++pair) {
        // Prefetches go in the order of memory, whatever the order of the loads.
        const std::ptrdiff_t turn = (strip * layout::kTileSteps + step) * kStripPairs + pair;
        WELTER_UNROLL
        for (int run = 0; run < kStepRuns; ++run) prefetch(operands.ahead.low, (turn * kStepRuns + run) * kPairBytes);
        WELTER_UNROLL
        for (int run = 0; run < kCodeRuns; ++run) prefetch(operands.ahead.codes, (turn * kCodeRuns + run) * kPairBytes);
        WELTER_UNROLL
        for (int part = 0; part < kPairBytes; part += sizeof(Words)) {
          accumulate_part<IsCoded>(operands, high, step, strip * kStripPairs + pair, part);
        }
      }
    }
  }

  /// Accumulates one vector of a pair of rows in one step, starting at byte `part` of the pair.
  template <bool IsCoded>
  WELTER_SIMD static void accumulate_part(const Operands& operands, const std::byte* high, std::ptrdiff_t step,
                                          std::ptrdiff_t pair, int part) {
    const std::ptrdiff_t in_run = pair * kPairBytes + part;
    const std::ptrdiff_t offset = step * kStepRuns * kRunBytes + in_run;
    const auto runs = IsCoded
                          ? Reader::expand(high + step * kRunBytes + in_run, operands.palettes + pair * kThreadBytes)
                          : typename Reader::Runs{{simd::load_vector<Words>(high + offset),
                                                   simd::load_vector<Words>(high + offset + kRunBytes)}};
    const int first_value = part / static_cast<int>(sizeof(float));
    auto sum = simd::load_vector<Floats>(&operands.accumulators[pair].at[first_value]);
    WELTER_UNROLL
    for (std::ptrdiff_t run = 0; run < kStepRuns; ++run) {
      const auto low = simd::load_vector<Words>(operands.tile.low + offset + run * kRunBytes);
      WELTER_UNROLL
      for (int line = 0; line < kRunLines; ++line) {
        const Line& inputs = operands.activations[step * kStepLines + run * kRunLines + line];
        sum = Simd::multiply_add(widen<Simd>(low, runs.at[run], line),
                                 simd::load_vector<Floats>(&inputs.at[first_value]), sum);
      }
    }
    simd::store_vector(&operands.accumulators[pair].at[first_value], sum);
  }
};

}  // namespace welter::cpu
