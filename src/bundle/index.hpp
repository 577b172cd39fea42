// The index that ends a packed file: enough to restore every byte without parsing any JSON.
#pragma once

#include "bundle/record.hpp"

namespace welter::bundle {

inline constexpr std::string_view kIndexMagic = "\x89WELTERI";
/// Starts a file of opaque bytes. As a header's length it is absurd, so no safetensors reader takes the file.
inline constexpr std::string_view kOpaqueMagic = "\x89WELTERO";

/// Plain bytes have a checksum for each block of this size.
inline constexpr std::uint64_t kPlainBlockBytes = std::uint64_t{1} << 16;

/// A stretch of the data that follows the preamble.
struct Segment {
  enum class Kind : std::uint8_t { plain, blob, duplicate };

  Kind kind = Kind::plain;
  std::uint64_t original_bytes = 0;
  std::uint64_t stored_bytes = 0;
  /// One for each block of a plain segment; for the others, that of the blob's header.
  std::vector<std::uint64_t> checksums{};
  std::uint32_t duplicate_of = 0;  ///< An earlier segment of the kind `blob`.

  // Sums over the segments before it.
  std::uint64_t original_offset = 0;  ///< In the original data.
  std::uint64_t stored_offset = 0;    ///< In the packed file.
};

struct Index {
  std::uint64_t stored_preamble_bytes = 0;
  std::vector<std::byte> original_preamble;  ///< Empty for opaque bytes.
  std::vector<Segment> segments;
  Seal seal;

  [[nodiscard]] bool is_opaque() const { return original_preamble.empty(); }
  [[nodiscard]] std::uint64_t original_data_bytes() const;
  [[nodiscard]] std::uint64_t original_file_bytes() const { return original_preamble.size() + original_data_bytes(); }
  [[nodiscard]] std::uint64_t stored_data_end() const;
  /// The stored preamble's checksum, then the record. The preamble states this size, so the record cannot cover it.
  [[nodiscard]] std::uint64_t stored_index_bytes() const { return sizeof(std::uint64_t) + seal.stored_bytes; }
  [[nodiscard]] std::uint64_t stored_file_bytes() const { return stored_data_end() + stored_index_bytes(); }
  /// The segment that holds a byte of the original data.
  [[nodiscard]] const Segment& segment_at(std::uint64_t original_offset) const;

  /// Adds a segment, with its offsets filled in.
  void append(Segment segment);
};

/// Writes the index's record after the segments, and sets its seal.
void write_index(Index& index, const Sink& sink);
/// Writes the preamble and its checksum, which completes the file.
void write_stored_preamble(const Index& index, Bytes preamble, const Sink& sink);

/// Checks that the index accounts for every byte of the file, and checks the preamble.
Index read_index(const Source& source);

}  // namespace welter::bundle
