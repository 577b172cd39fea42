// How the copy engine sees x and y: as *boxes* of one step's columns, or one consumer's rows, by a tile's tokens.
#pragma once

#include <cuda.h>

namespace welter::cuda {

struct TensorMaps {
  CUtensorMap activations{};
  /// The engine fills in a row that lies past the last token several times more slowly than it copies one. So the last
  /// box is cut short, and the rest of its stage keeps whatever it holds: that reaches only outputs that are never
  /// stored.
  CUtensorMap last_activations{};
  CUtensorMap outputs{};  ///< Set only where `Output::box_tokens` is.
};

}  // namespace welter::cuda
