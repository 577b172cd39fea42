// Where the arrays lie in files of weights other than safetensors. Nothing is unpickled. The codec needs no dtype: it
// recognises floats by their bytes, provided that it gets each array from its start.
#pragma once

#include "base/file.hpp"

namespace welter::storage {

struct Range {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;

  [[nodiscard]] std::uint64_t end() const { return offset + bytes; }
};

/// The larger arrays of a zip (`torch.save`, `.npz`), pickle, tar, GGUF, ONNX or `.npy` file, in order and without
/// overlap. Any other file has none, and a broken one has those that were found before the break.
std::vector<Range> find_arrays(const Source& source);

}  // namespace welter::storage
