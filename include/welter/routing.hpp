// The steps on either side of `multiply_routed`. Each is one launch that never allocates or synchronises.
#pragma once

#include <cstdint>
#include <span>

#include "welter/matrix.hpp"

#pragma GCC visibility push(default)
namespace welter {

/// Rows, one for each token and each of its `top_k` choices, in order of expert and then of choice.
struct RowOrder {
  std::span<std::int32_t> token_ends;  ///< Where each expert's rows end.
  std::int32_t* places = nullptr;      ///< Each choice's row.
  std::int32_t* sources = nullptr;     ///< Each row's token, up to the last end.
};

/// A choice that is not below `token_ends.size()`, or is negative, is another process's expert: its place is -1.
void sort_choices(std::span<const std::int32_t> choices, int top_k, const RowOrder& order, const Queue& queue);

/// Contiguous tokens, and `top_k` times as many rows. Fastest if `width` is a multiple of 8 and both are aligned to 16.
struct Routes {
  const std::int32_t* places = nullptr;  ///< tokens x top_k. One that names no row is left out.
  std::int64_t tokens = 0;
  std::int64_t top_k = 0;
  std::int64_t width = 0;
};

/// Copies each token to its rows. The rows that no place names are left unwritten.
void spread_tokens(const Routes& routes, const Bf16* x, Bf16* rows, const Queue& queue);

/// Each token's sum of its rows, times `weights` (tokens x top_k) unless that is null. It adds in FP32, in the order of
/// the choices, and gives the same bits on every device.
void combine_rows(const Routes& routes, const Bf16* rows, const float* weights, Bf16* y, const Queue& queue);

}  // namespace welter
#pragma GCC visibility pop
