// The index that ends a packed file: enough to restore every byte without parsing any JSON.
#pragma once

#include "storage/format/base_name.hpp"
#include "storage/format/record.hpp"

namespace welter::storage {

inline constexpr std::string_view kIndexMagic = "\x89WELTERI";
/// Starts a file of opaque bytes. To `torch.load` it is a pickle that imports a module, whose name it prints when that
/// fails. As a header's length it is absurd, so no safetensors reader takes the file.
inline constexpr std::string_view kOpaquePreamble =
    "\x80\x02"
    "cThis file was packed by Welter: restore it with `welter unpack`, or install Welter and use `welter run PROGRAM` "
    "or `import welter\ntorch`\n";
/// What starts one in versions 1 and 2.
inline constexpr std::string_view kOldOpaquePreamble = "\x89WELTERO";

/// Plain bytes have a checksum for each block of this size.
inline constexpr std::uint64_t kPlainBlockBytes = std::uint64_t{1} << 16;

/// The tensor of the base that a blob's differences are from.
struct BaseTensor {
  /// For each of the blob's chunks, that of the base's chunk; or 0 past the end of the base's tensor.
  std::vector<std::uint64_t> checksums{};
};

/// A blob in another file of the bundle.
struct BlobPlace {
  std::string path;
  std::uint64_t stored_offset = 0;
  std::uint64_t stored_bytes = 0;
  std::uint64_t header_checksum = 0;
};

/// A stretch of the data that follows the preamble.
struct Segment {
  enum class Kind : std::uint8_t { plain, blob, duplicate, shared };

  Kind kind = Kind::plain;
  std::uint64_t original_bytes = 0;
  std::uint64_t stored_bytes = 0;
  /// One for each block of a plain segment; for the others, that of the blob's header.
  std::vector<std::uint64_t> checksums{};
  std::uint32_t duplicate_of = 0;  ///< An earlier segment of the kind `blob`.
  BlobPlace place{};               ///< Of a shared segment's data.
  std::optional<BaseTensor> base_tensor{};

  // These are not stored: they are the sums of the sizes of the segments before it.
  std::uint64_t original_offset = 0;  ///< In the original data.
  std::uint64_t stored_offset = 0;    ///< In the packed file.
};

struct Index {
  std::uint64_t stored_preamble_bytes = 0;
  std::vector<std::byte> original_preamble;  ///< Empty for opaque bytes.
  std::vector<Segment> segments;
  Seal seal;
  std::string path{};  ///< In its bundle, if that is a folder. Version 1 lacks it.
  std::optional<BaseName> base{};

  [[nodiscard]] bool is_opaque() const { return original_preamble.empty(); }
  [[nodiscard]] std::uint64_t original_data_bytes() const;
  [[nodiscard]] std::uint64_t original_file_bytes() const { return original_preamble.size() + original_data_bytes(); }
  [[nodiscard]] std::uint64_t stored_data_end() const;
  /// The stored preamble's checksum, then the record. The preamble states this size, so the record cannot cover it.
  [[nodiscard]] std::uint64_t stored_index_bytes() const { return sizeof(std::uint64_t) + seal.stored_bytes; }
  [[nodiscard]] std::uint64_t stored_file_bytes() const { return stored_data_end() + stored_index_bytes(); }
  /// The segment that holds a byte of the original data.
  [[nodiscard]] const Segment& segment_at(std::uint64_t original_offset) const;
  /// The segment itself, or the one that a duplicate repeats.
  [[nodiscard]] const Segment& data_segment(const Segment& segment) const {
    return segment.kind == Segment::Kind::duplicate ? segments[segment.duplicate_of] : segment;
  }

  /// Adds a segment, with its offsets filled in.
  void append(Segment segment);
};

/// Writes the index's record after the segments, and sets its seal.
void write_index(Index& index, const Sink& sink);
/// Writes the preamble and its checksum, which completes the file.
void write_stored_preamble(const Index& index, Bytes preamble, const Sink& sink);

/// Whether a stored path has only plain parts, so that it cannot lead out of its folder.
bool stays_inside(std::string_view path);

/// Checks that the index accounts for every byte of the file.
Index read_index_alone(const Source& source);
/// Also checks the stored preamble, which only other programs need.
Index read_index(const Source& source);

}  // namespace welter::storage
