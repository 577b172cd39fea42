// A model's projections, as its checkpoint names them.
#pragma once

#include <span>
#include <vector>

#include "load/merge.hpp"
#include "welter/product.hpp"

namespace welter {

/// One product of a decoding step.
struct Projection {
  std::vector<std::size_t> tensors;  ///< There are several if they read the same input and are merged.
  Epilogue epilogue = Epilogue::none;
  bool is_multiplied = true;  ///< This is false for experts, which follow no plan, and for an untied embedding.
};

/// The BF16 matrices, in the order in which a transformer uses them.
std::vector<Projection> projections_of(std::span<const TensorEntry> tensors, bool merges);

/// Merged tensors lie one below the other; for SwiGLU, their rows alternate.
DenseMatrix read_projection(const TensorReader& reader, const Projection& projection, const Queue& queue);

}  // namespace welter
