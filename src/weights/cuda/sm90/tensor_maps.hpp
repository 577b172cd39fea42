// The TMA descriptors of x and y. TMA moves *boxes*: a tile's tokens by one step's columns, or by one consumer's rows.
#pragma once

#include <cuda.h>

namespace welter::cuda {

struct TensorMaps {
  CUtensorMap activations{};
  /// TMA zero-fills a row past the last token several times more slowly than it copies one. So the last box is shorter,
  /// and the rest of its stage keeps its old contents, which affect only outputs that are never stored.
  CUtensorMap last_activations{};
  CUtensorMap outputs{};  ///< This is set only if `Output::box_tokens` is not 0.
};

}  // namespace welter::cuda
