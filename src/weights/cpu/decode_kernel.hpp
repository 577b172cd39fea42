// Writes a band's weights back in row-major order.
#pragma once

#include <algorithm>
#include <array>

#include "weights/cpu/band_reader.hpp"

namespace welter::cpu {

template <class Simd>
class DecodeKernel : public ForEveryLayout<DecodeKernel<Simd>> {
 public:
  template <class Code>
  WELTER_SIMD static void run_code(const Band& band, Bf16* weights) {
    BandReader<Simd, Code> reader(band);
    const layout::Geometry& geometry = band.matrix->geometry;
    for (int column_tile = 0; column_tile < geometry.column_tiles(); ++column_tile) {
      const int first_column = column_tile * layout::kTileColumns;
      const int columns = std::min(layout::kTileColumns, geometry.in_features - first_column);
      for (int row_tile = 0; row_tile < band.row_tiles; ++row_tile) {
        const Planes tile = reader.read(row_tile, column_tile);
        const std::int64_t first_row = std::int64_t{band.first_row_tile + row_tile} * layout::kTileRows;
        const int rows = static_cast<int>(std::min<std::int64_t>(layout::kTileRows, geometry.out_features - first_row));
        for (int pair = 0; 2 * pair < rows; ++pair) {
          const PairRows decoded = decode_pair(tile, pair);
          for (int row = 2 * pair; row < std::min(2 * pair + 2, rows); ++row) {
            std::memcpy(weights + (first_row + row) * geometry.in_features + first_column, decoded[row % 2].data(),
                        columns * sizeof(Bf16));
          }
        }
      }
    }
  }

 private:
  using Words = typename Simd::Words;
  /// A word is the weights of two neighbouring columns.
  using PairRows = std::array<std::array<simt::Word, layout::kTileColumns / 2>, 2>;

  static constexpr int kRunWords = kPairBytes * sizeof(Bf16) / sizeof(simt::Word);

  WELTER_SIMD static PairRows decode_pair(const Planes& tile, int pair) {
    PairRows rows;
    const std::ptrdiff_t runs = std::ptrdiff_t{tile.steps} * kStepRuns;
    for (std::ptrdiff_t run = 0; run < runs; ++run) {
      prefetch(tile.low_ahead, (pair * runs + run) * kPairBytes);
      if (tile.high_ahead != nullptr) prefetch(tile.high_ahead, (pair * runs + run) * kPairBytes);
      // Indexed by [half of the run][thread][row][half of the quad].
      std::array<simt::Word, kRunWords> zipped;
      WELTER_UNROLL
      for (int part = 0; part < kPairBytes; part += sizeof(Words)) {
        const auto low = simd::load_vector<Words>(tile.low + run * kRunBytes + pair * kPairBytes + part);
        const auto high = simd::load_vector<Words>(tile.high + run * kRunBytes + pair * kPairBytes + part);
        simd::store_vector(&zipped[part / sizeof(simt::Word)], Simd::zip_low_bytes(low, high));
        simd::store_vector(&zipped[(kPairBytes + part) / sizeof(simt::Word)], Simd::zip_high_bytes(low, high));
      }
#pragma GCC unroll 32
      for (int word = 0; word < kRunWords; ++word) {
        const int column = layout::column_of(word / 4 % 4, word / kLineValues * 2, word % 2 * 2);
        rows[word / 2 % 2][run * (kRunWords / 2) + column / 2] = zipped[word];
      }
    }
    return rows;
  }
};

}  // namespace welter::cpu
