// Finding the safetensors files of a model, packed or not.
#pragma once

#include "bundle/tensor_file.hpp"

namespace welter::bundle {

struct TensorFiles {
  std::vector<TensorFile> files;
  std::vector<std::string> omissions;  ///< As `TensorReader::omissions`.
};

/// Opens what `TensorReader` does, but nothing that those files need in turn.
TensorFiles open_tensor_files(std::span<const fs::path> paths);

}  // namespace welter::bundle
