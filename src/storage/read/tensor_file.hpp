// One open file of a model: a safetensors file or a packed file, with its tensors.
#pragma once

#include "storage/format/safetensors.hpp"
#include "storage/read/base_places.hpp"
#include "storage/read/packed_file.hpp"

namespace welter::storage {

struct TensorFile {
  std::string path;  ///< As `FileReport::path`.
  InputFile file;
  std::optional<Index> index;  ///< None if it is not packed.
  Header header;               ///< The original one. Opaque bytes have no tensors.
  std::uint64_t data_offset = 0;
  fs::path root{};  ///< Of the bundle whose other files it may share tensors with.
  std::vector<BasePlace> base_places{};
  Surroundings surroundings{};  ///< What `BaseFinder` has opened for it.
  std::size_t found_under = 0;  ///< Which of a reader's paths it was found under.

  /// A file that is packed or not, whatever any manifest says of it.
  static TensorFile open(const fs::path& file, std::string path);
  /// `origin` is where the file was written, if it is now read through another of its names.
  static TensorFile of_index(std::string path, InputFile file, Index index, const fs::path& origin);
  /// Throws `NotSafetensors`.
  static TensorFile of_unpacked(std::string path, InputFile file);

  /// Of a packed file.
  [[nodiscard]] PackedFile packed() const { return {file, index.value(), &surroundings}; }
  /// The segment that has a tensor's data, or says which other file has: for a duplicate, that of the first copy.
  [[nodiscard]] const Segment& data_segment(const HeaderTensor& tensor) const;
  /// The tensor that a segment holds, then its duplicates. A base may have a tied tensor under any of its names.
  [[nodiscard]] std::vector<const HeaderTensor*> tensors_of(const Segment& segment) const;
  /// Opens the other file that holds a segment's data, if there is one.
  void open_neighbour(const Segment& segment);

  /// The pieces that hold the bytes from `first` up to `end` of a tensor, with `first` going to offset 0.
  [[nodiscard]] std::vector<Piece> pieces(const HeaderTensor& tensor, std::uint64_t first, std::uint64_t end) const;
  /// The same, from the start of a chunk, with a piece for each chunk. Plain bytes come without checksums.
  [[nodiscard]] std::vector<Piece> chunks(const HeaderTensor& tensor, std::uint64_t first, std::uint64_t end) const;

  /// Reads the base's chunks that the file uses. Throws unless they have the SHA-256 that it names.
  void require_base_hash(Work& work) const;

  /// For each segment that needs a base, by its stored offset: the places of its tensors in `header`.
  std::multimap<std::uint64_t, std::size_t> delta_tensors{};
};

/// How a tensor is stored under `index`, which may be null.
TensorEntry describe_tensor(const std::string& path, const HeaderTensor& tensor, const Index* index);

}  // namespace welter::storage
