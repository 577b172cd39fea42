// Getting the weights of a packed matrix back.
#pragma once

#include "welter/matrix.hpp"

#pragma GCC visibility push(default)
namespace welter {

/// Writes every weight back, bit for bit, as a contiguous row-major matrix. A GPU uses at most `multiprocessors` SMs
/// for it, or all of them for 0. It never allocates or synchronises.
void decode(const PackedView& matrix, Bf16* weights, const Queue& queue, int multiprocessors = 0);

/// See `Linear::gather_rows`.
void gather_rows(const PackedView& matrix, std::span<const std::int64_t> rows, Bf16* out, const Queue& queue);

}  // namespace welter
#pragma GCC visibility pop
