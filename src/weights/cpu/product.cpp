#include "weights/cpu/product.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>

#include "base/bf16.hpp"
#include "base/threads.hpp"

namespace welter::cpu {
namespace {

using layout::kTileColumns;
using layout::kTileRows;

/// The weights are decoded once for this many tokens, whose accumulators must stay in L2.
constexpr int kMostTokens = 64;
constexpr std::int64_t kMostActivationBytes = std::int64_t{16} << 20;
/// A band's tiles of one column are neighbours in memory, so a taller band reads longer runs.
constexpr int kMostBandTiles = 8;
constexpr int kBandsPerThread = 4;
/// Below this many activations, arranging them is quicker than waiting for threads.
constexpr std::int64_t kWorthArrangingInParallel = 1 << 15;
/// Below this many multiplications, waking threads costs more than it saves.
constexpr std::int64_t kWorthThreads = 1 << 16;

/// Writes one token's activations for one tile, from `x` on, in the order of the weights' lines.
void arrange(const Bf16* x, int columns, Line* lines) {
  std::array<Bf16, kTileColumns> padded{};
  std::copy_n(x, columns, padded.begin());
  for (int step = 0; step < layout::kTileSteps; ++step) {
    WELTER_UNROLL
    for (int line = 0; line < kStepLines; ++line) {
      WELTER_UNROLL
      for (int value = 0; value < kLineValues; ++value) {
        lines[step * kStepLines + line].at[value] =
            to_float(padded[step * layout::kStepColumns + column_in_step(line, value)]);
      }
    }
  }
}

float row_sum(const Line& accumulators, int row) {
  float sum = 0;
  for (int value = 2 * row; value < kLineValues; value += 4) sum += accumulators.at[value] + accumulators.at[value + 1];
  return sum;
}

float rounded(float value) { return to_float(to_bf16(value)); }

/// Adds the bias to one token's accumulators for one row tile, and writes those that are among the rows asked for.
void write_outputs(const Line* accumulators, int row_tile, int first_row, int rows, const Product& product, float scale,
                   Bf16* y) {
  const auto output = [&](int row) {
    const float sum = row_sum(accumulators[row % kTileRows / 2], row % 2) * scale;
    return product.bias != nullptr ? sum + to_float(product.bias[row]) : sum;
  };
  const int begin = std::max(first_row, row_tile * kTileRows);
  const int end = std::min(first_row + rows, (row_tile + 1) * kTileRows);
  if (product.epilogue == Epilogue::none) {
    for (int row = begin; row < end; ++row) y[row - first_row] = to_bf16(output(row));
    return;
  }
  for (int row = begin; row < end; row += 2) {
    const float gate = rounded(output(row));
    const float silu = gate / (1 + std::exp(-gate));
    const float factor = product.epilogue == Epilogue::swiglu_compiled ? silu : rounded(silu);
    y[(row - first_row) / 2] = to_bf16(factor * rounded(output(row + 1)));
  }
}

void arrange_tokens(const layout::Geometry& geometry, const Product& product, Line* activations, int threads) {
  const int column_tiles = geometry.column_tiles();
  const bool in_parallel = product.tokens * geometry.in_features >= kWorthArrangingInParallel;
#pragma omp parallel for schedule(static) collapse(2) num_threads(threads) if (in_parallel)
  for (int tile = 0; tile < column_tiles; ++tile) {
    for (std::int64_t token = 0; token < product.tokens; ++token) {
      const int first_column = tile * kTileColumns;
      arrange(product.x + token * product.x_stride + first_column,
              std::min(kTileColumns, geometry.in_features - first_column),
              activations + (tile * product.tokens + token) * kTileLines);
    }
  }
}

/// The product for at most kMostTokens, whose activations have been arranged.
void multiply_batch(const layout::Sections& matrix, int first_row, int rows, const Product& product,
                    const Line* activations, int threads, const Kernels& kernels, const float* scales) {
  const auto tokens = static_cast<int>(product.tokens);
  const int first_tile = first_row / kTileRows;
  const int end_tile = ceil_div(first_row + rows, kTileRows);
  const int band_tiles = std::clamp(
      std::min((end_tile - first_tile) / (threads * kBandsPerThread), kMostTokens / tokens), 1, kMostBandTiles);
  const std::ptrdiff_t tile_accumulators = std::ptrdiff_t{tokens} * kTilePairs;
  const auto all_accumulators = std::make_unique_for_overwrite<Line[]>(threads * band_tiles * tile_accumulators);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int row_tile = first_tile; row_tile < end_tile; row_tile += band_tiles) {
    const Band band{&matrix, row_tile, std::min(band_tiles, end_tile - row_tile)};
    Line* accumulators = &all_accumulators[omp_get_thread_num() * band_tiles * tile_accumulators];
    std::fill_n(accumulators, band.row_tiles * tile_accumulators, Line{});
    kernels.multiply(band, {tokens, activations, accumulators});
    for (int tile = row_tile; tile < row_tile + band.row_tiles; ++tile) {
      for (std::int64_t token = 0; token < tokens; ++token, accumulators += kTilePairs) {
        const float scale = scales != nullptr ? scales[token] : 1;
        write_outputs(accumulators, tile, first_row, rows, product, scale, product.y + token * product.y_stride);
      }
    }
  }
}

}  // namespace

void multiply(const layout::Sections& matrix, int first_row, int rows, const Product& product, const Queue& queue,
              const Kernels& kernels, const float* scales) {
  const std::int64_t token_lines = std::int64_t{matrix.geometry.column_tiles()} * kTileLines;
  const std::int64_t affordable = kMostActivationBytes / (token_lines * std::int64_t{sizeof(Line)});
  const std::int64_t batch_tokens = std::min(product.tokens, std::clamp<std::int64_t>(affordable, 1, kMostTokens));
  const bool worth_threads = std::int64_t{rows} * matrix.geometry.in_features * batch_tokens >= kWorthThreads;
  // Use all threads or one. A team of any other size would make OpenMP stop and start threads between our calls and
  // PyTorch's.
  const int threads = worth_threads ? thread_count(queue) : 1;
  const auto activations = std::make_unique_for_overwrite<Line[]>(batch_tokens * token_lines);
  for (std::int64_t first_token = 0; first_token < product.tokens; first_token += batch_tokens) {
    Product batch = product;
    batch.x += first_token * product.x_stride;
    batch.y += first_token * product.y_stride;
    batch.tokens = std::min(batch_tokens, product.tokens - first_token);
    arrange_tokens(matrix.geometry, batch, activations.get(), threads);
    multiply_batch(matrix, first_row, rows, batch, activations.get(), threads, kernels,
                   scales != nullptr ? scales + first_token : nullptr);
  }
}

}  // namespace welter::cpu
