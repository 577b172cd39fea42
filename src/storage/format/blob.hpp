// A blob: one tensor, as a header and its chunks.
#pragma once

#include "storage/format/pieces.hpp"
#include "welter/bundle.hpp"

namespace welter::storage {

inline constexpr std::size_t kMagicBytes = 8;
/// Blobs and their headers are padded to this, so that the tensors between them keep their alignment.
inline constexpr std::uint64_t kBlobAlignment = 8;

/// Whether bytes start with a blob's mark.
bool is_blob(Bytes bytes);

struct BlobInfo {
  TensorType type;
  /// If set, the blob holds no data: its tensor equals the one of this name in the same file.
  std::optional<std::string> duplicate_of;
  /// If set, the blob holds no data: this other file of the bundle does.
  std::optional<std::string> stored_in{};
};

struct ChunkEntry {
  codec::Codec codec = codec::Codec::raw;
  std::uint32_t stored_bytes = 0;
  Checksums checksums;
};

struct BlobHeader {
  BlobInfo info;
  std::vector<ChunkEntry> chunks{};  ///< None if it holds no data.

  /// The lowest format version that can hold it.
  [[nodiscard]] std::uint32_t version() const;
};

inline bool holds_data(const BlobInfo& info) { return !info.duplicate_of && !info.stored_in; }

std::uint32_t original_chunk_bytes(std::uint64_t original_bytes, std::uint64_t chunk);
std::uint64_t chunk_count(std::uint64_t original_bytes);

/// The size of a blob's header, which is known before any chunk is coded.
std::uint64_t blob_header_bytes(const BlobInfo& info);
/// Returns the header's bytes, of which the last eight are its checksum.
std::vector<std::byte> write_blob_header(const BlobHeader& header);

/// A blob whose header, size and padding have been checked.
class StoredBlob {
 public:
  StoredBlob(const Source& source, std::uint64_t offset, std::uint64_t bytes);

  [[nodiscard]] const BlobInfo& info() const { return header_.info; }
  [[nodiscard]] const std::vector<ChunkEntry>& chunks() const { return header_.chunks; }
  [[nodiscard]] std::uint64_t header_checksum() const { return header_checksum_; }

  /// Appends the pieces that hold the original bytes from `first` up to `end`, with `first` going to `output_offset`.
  void list_pieces(std::uint64_t first, std::uint64_t end, std::uint64_t output_offset,
                   std::vector<Piece>& pieces) const;

 private:
  const Source* source_;
  BlobHeader header_;
  std::uint64_t header_checksum_ = 0;
  std::uint64_t chunks_offset_ = 0;
};

}  // namespace welter::storage
