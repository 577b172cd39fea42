// Finding tensors in safetensors files, packed or not.
#pragma once

#include "bundle/index.hpp"
#include "bundle/pieces.hpp"
#include "bundle/safetensors.hpp"
#include "bundle/stored_bundle.hpp"

namespace welter::bundle {

struct TensorFile {
  std::string path;  ///< As `FileReport::path`.
  InputFile file;
  std::optional<Index> index;  ///< None if it is not packed.
  Header header;               ///< The original one.
  std::uint64_t data_offset = 0;

  static TensorFile of_packed(const StoredBundle& stored, const Entry& entry);
  /// Throws `NotSafetensors`.
  static TensorFile of_unpacked(std::string path, InputFile file);

  /// The pieces that hold the bytes from `first` up to `end` of a tensor, with `first` going to offset 0.
  [[nodiscard]] std::vector<Piece> pieces(const HeaderTensor& tensor, std::uint64_t first, std::uint64_t end) const;
  void verify_plain_segments(Work& work) const;
};

/// How a tensor is stored under `index`, which may be null.
TensorEntry describe_tensor(const std::string& path, const HeaderTensor& tensor, const Index* index);

/// Opens what `TensorReader` does.
std::vector<TensorFile> open_tensor_files(const fs::path& path);

}  // namespace welter::bundle
