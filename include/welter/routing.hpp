// The steps before and after `Linear::multiply_routed`. Each is one launch that never allocates or synchronises.
#pragma once

#include <cstdint>
#include <span>

#include "welter/matrix.hpp"

#pragma GCC visibility push(default)
namespace welter {

/// The order of the experts' input rows. There is one row for each of the `top_k` choices of each token. Rows are
/// sorted by expert, and then by the index of the choice.
struct RowOrder {
  std::span<std::int32_t> token_ends;  ///< Where each expert's rows end.
  std::int32_t* places = nullptr;      ///< The row of each choice.
  std::int32_t* sources = nullptr;     ///< The token of each row, up to the last end.
  const float* weights = nullptr;      ///< If given, the weight of each choice.
  float* scales = nullptr;             ///< With `weights`, the weight of each row, for `Routing::scales`.
};

/// A choice that is negative, or not below `token_ends.size()`, names another process's expert. Its place is -1.
void sort_choices(std::span<const std::int32_t> choices, int top_k, const RowOrder& order, const Queue& queue);

/// Describes contiguous tokens, and `top_k` times as many rows. Moving them is fastest if `width` is a multiple of 8
/// and both arrays are aligned to 16 bytes.
struct Routes {
  const std::int32_t* places = nullptr;  ///< This is tokens x top_k. A place that names no row is left out.
  std::int64_t tokens = 0;
  std::int64_t top_k = 0;
  std::int64_t width = 0;
};

/// Copies each token to its rows. The rows that no place names are left unwritten.
void spread_tokens(const Routes& routes, const Bf16* x, Bf16* rows, const Queue& queue);

/// Sums each token's rows, multiplied by `weights` (tokens x top_k) unless that is null. It adds in FP32 in the order
/// of the choices, and gives the same bits on every device.
void combine_rows(const Routes& routes, const Bf16* rows, const float* weights, Bf16* y, const Queue& queue);

}  // namespace welter
#pragma GCC visibility pop
