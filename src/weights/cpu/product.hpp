#pragma once

#include "weights/cpu/kernels.hpp"
#include "welter/product.hpp"

namespace welter::cpu {

/// Multiplies by `rows` rows of the matrix from `first_row` on, whose outputs start at column 0 of y. The bias is
/// indexed by the matrix's own rows. The product has been checked, and its strides are filled in. `scales` are as in
/// `Routing`.
///
/// An output is summed in one fixed order, whatever the layout, the instruction set, the threads and the other tokens.
void multiply(const layout::Sections& matrix, int first_row, int rows, const Product& product, const Queue& queue,
              const Kernels& kernels = best_kernels(), const float* scales = nullptr);

}  // namespace welter::cpu
