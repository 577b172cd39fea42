// Reading a packed file.
#pragma once

#include <map>

#include "storage/format/blob.hpp"
#include "storage/format/index.hpp"
#include "storage/format/safetensors.hpp"

namespace welter::storage {

/// Whether either end of the file has a packed file's mark, so that one damaged end is not taken for another kind of
/// file.
bool looks_packed(const Source& source);

struct TensorFile;

/// A tensor of a base.
struct FoundTensor {
  std::shared_ptr<TensorFile> file;
  const HeaderTensor* header;

  [[nodiscard]] std::uint64_t bytes() const { return header->end - header->begin; }
  [[nodiscard]] bool is_blob() const;
  /// Its segment, if it is stored as differences from a base of its own; or null.
  [[nodiscard]] const Segment* chain_segment() const;
  /// The tensor that those differences are from, once that has been found; or null if it has none.
  [[nodiscard]] const FoundTensor* base() const;

  /// A piece for each of these chunks, up to its end.
  [[nodiscard]] std::vector<Piece> chunks(std::uint64_t first_chunk, std::uint64_t end_chunk) const;
  /// Of its first `count` chunks. A blob has them in its header, and anything else is read.
  [[nodiscard]] std::vector<std::uint64_t> checksums(std::uint64_t count) const;
};

/// What a packed file needs besides itself.
struct Surroundings {
  std::map<std::string, InputFile> neighbours;        ///< The files that hold its shared tensors, by their paths.
  std::map<std::uint64_t, FoundTensor> base_tensors;  ///< By the stored offset of the segment that needs each.
};

struct PackedFile {
  const Source& source;
  const Index& index;
  /// It may be null if the file has no base and shares nothing, or for `check_stored_bytes`.
  const Surroundings* surroundings = nullptr;

  /// The base's chunks for a segment, as pieces that are checked against the checksums that the index has for them.
  [[nodiscard]] std::vector<Piece> base_chunks(const Segment& segment, std::uint64_t first_chunk,
                                               std::uint64_t end_chunk) const;

  /// The blob with the data of a segment that is not plain.
  [[nodiscard]] StoredBlob data_of(const Segment& segment) const;

  /// Appends the pieces that hold the bytes from `first` up to `end` of a segment, with `first` going to
  /// `output_offset`.
  void list_pieces(const Segment& segment, std::uint64_t first, std::uint64_t end, std::uint64_t output_offset,
                   std::vector<Piece>& pieces) const;

  /// Gives `sink` the original file. This checks every stored byte that `read_index` did not.
  void restore(const Sink& sink, Work& work) const;
  /// Checks the same bytes, but decodes nothing.
  void check_stored_bytes(Work& work) const;
};

}  // namespace welter::storage
