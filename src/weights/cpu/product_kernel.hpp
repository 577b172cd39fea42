// The CPU product's inner loops.
#pragma once

#include <algorithm>

#include "weights/cpu/band_reader.hpp"
#include "weights/cpu/one_token_kernel.hpp"

namespace welter::cpu {

template <class Simd>
class ProductKernel : public ForEveryLayout<ProductKernel<Simd>> {
 public:
  template <class Code>
  WELTER_SIMD static void run_code(const Band& band, const BandProduct& product) {
    if constexpr (OneTokenKernel<Simd, Code>::kApplies) {
      if (product.tokens == 1) return OneTokenKernel<Simd, Code>::run(band, product);
    }
    BandReader<Simd, Code> reader(band);
    const std::ptrdiff_t tokens = product.tokens;
    for (int column_tile = 0; column_tile < band.matrix->geometry.column_tiles(); ++column_tile) {
      for (int row_tile = 0; row_tile < band.row_tiles; ++row_tile) {
        accumulate_tokens<Simd::kMostTokens>(reader.read(row_tile, column_tile), product.tokens,
                                             product.activations + column_tile * tokens * kTileLines,
                                             product.accumulators + row_tile * tokens * kTilePairs);
      }
    }
  }

 private:
  using Words = typename Simd::Words;
  using Floats = typename Simd::Floats;

  static constexpr int kVectorBytes = sizeof(Words);

  /// A piece of a tile. A vector narrower than a line covers one `part` of it.
  struct Piece {
    int first_run;
    int runs;
    int first_pair;
    int part;
  };

  /// Takes the tokens in groups of `Tokens`, and what is left in ever smaller ones.
  template <int Tokens>
  WELTER_SIMD static void accumulate_tokens(const Planes& tile, int tokens, const Line* activations,
                                            Line* accumulators) {
    constexpr int kPairs = std::min(4, Simd::kAccumulators / Tokens);
    const int tile_runs = tile.steps * kStepRuns;
    // One token is bound by memory, which is fastest read in order. More are bound by arithmetic.
    const int runs = Tokens == 1 ? 1 : tile_runs;
    for (; tokens >= Tokens; tokens -= Tokens) {
      for (int first_run = 0; first_run < tile_runs; first_run += runs) {
        for (int pair = 0; pair < kTilePairs; pair += kPairs) {
          for (int part = 0; part < kPairBytes / kVectorBytes; ++part) {
            accumulate<kPairs, Tokens>(tile, {first_run, runs, pair, part}, activations, accumulators);
          }
        }
      }
      activations += std::ptrdiff_t{Tokens} * kTileLines;
      accumulators += std::ptrdiff_t{Tokens} * kTilePairs;
    }
    if constexpr (Tokens > 1) accumulate_tokens<Tokens / 2>(tile, tokens, activations, accumulators);
  }

  /// Keeps the accumulators of `Pairs` pairs of rows by `Tokens` tokens in registers across some runs.
  template <int Pairs, int Tokens>
  WELTER_SIMD static void accumulate(const Planes& tile, Piece piece, const Line* activations, Line* accumulators) {
    const auto [first_run, runs, first_pair, part] = piece;
    const int first_value = part * kVectorBytes / static_cast<int>(sizeof(float));
    Floats totals[Tokens][Pairs];
    WELTER_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      WELTER_UNROLL
      for (int pair = 0; pair < Pairs; ++pair) {
        totals[token][pair] =
            simd::load_vector<Floats>(&accumulators[token * kTilePairs + first_pair + pair].at[first_value]);
      }
    }
    for (std::ptrdiff_t run = first_run; run < first_run + runs; ++run) {
      const std::ptrdiff_t offset = run * kRunBytes + first_pair * kPairBytes + part * kVectorBytes;
      if (part == 0) {
        WELTER_UNROLL
        for (int pair = 0; pair < Pairs; ++pair) {
          // Prefetches go in the order of memory, whatever the order of the loads.
          const std::ptrdiff_t line =
              (first_run * kTilePairs + first_pair * runs + (run - first_run) * Pairs + pair) * kPairBytes;
          prefetch(tile.low_ahead, line);
          if (tile.high_ahead != nullptr) prefetch(tile.high_ahead, line);
        }
      }
      WELTER_UNROLL
      for (int line = 0; line < kRunLines; ++line) {
        Floats weights[Pairs];
        WELTER_UNROLL
        for (int pair = 0; pair < Pairs; ++pair) {
          const auto low = simd::load_vector<Words>(tile.low + offset + pair * kPairBytes);
          const auto high = simd::load_vector<Words>(tile.high + offset + pair * kPairBytes);
          weights[pair] = widen<Simd>(low, high, line);
        }
        WELTER_UNROLL
        for (int token = 0; token < Tokens; ++token) {
          const Line& inputs = activations[token * kTileLines + run * kRunLines + line];
          const auto x = simd::load_vector<Floats>(&inputs.at[first_value]);
          WELTER_UNROLL
          for (int pair = 0; pair < Pairs; ++pair) {
            totals[token][pair] = Simd::multiply_add(weights[pair], x, totals[token][pair]);
          }
        }
      }
    }
    WELTER_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      WELTER_UNROLL
      for (int pair = 0; pair < Pairs; ++pair) {
        simd::store_vector(&accumulators[token * kTilePairs + first_pair + pair].at[first_value], totals[token][pair]);
      }
    }
  }
};

}  // namespace welter::cpu
