// Several tensors of a bundle as one matrix.
#pragma once

#include <span>
#include <vector>

#include "welter/bundle.hpp"
#include "welter/merge.hpp"

namespace welter {

struct DenseMatrix {
  Buffer memory;
  DenseView view;
};

/// Where these tensors lie once merged. Throws unless they are BF16 matrices, or stacks of them, that can be.
std::vector<PartRows> place_tensors(const TensorReader& reader, std::span<const std::size_t> parts, bool interleaved);

/// Decodes the tensors one below the other or, if `interleaved`, a row of each in turn. Waits for the queue.
DenseMatrix read_merged(const TensorReader& reader, std::span<const std::size_t> parts, bool interleaved,
                        const Queue& queue);

}  // namespace welter
