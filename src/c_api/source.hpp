// Several tensors of a bundle as one matrix.
#pragma once

#include <span>

#include "welter/bundle.hpp"
#include "welter/matrix.hpp"

namespace welter::c_api {

struct DenseMatrix {
  Buffer memory;
  DenseView view;
};

/// Decodes the tensors one below the other or, if `interleaved`, a row of each in turn. Waits for the queue.
DenseMatrix read_merged(const TensorReader& reader, std::span<const char* const> names, bool interleaved,
                        const Queue& queue);

}  // namespace welter::c_api
