// Finding the safetensors files of a model, packed or not.
#pragma once

#include "storage/read/tensor_file.hpp"

namespace welter::storage {

struct TensorFiles {
  std::vector<TensorFile> files;
  std::vector<std::string> omissions;  ///< As `TensorReader::omissions`.
};

/// Opens what `TensorReader` does, but nothing that those files need in turn.
TensorFiles open_tensor_files(std::span<const fs::path> paths);

}  // namespace welter::storage
