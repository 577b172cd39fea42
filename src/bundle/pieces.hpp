// Pieces: runs of stored bytes that are checked and decoded on their own. Everything is read back as a list of them.
#pragma once

#include <optional>

#include "bundle/file.hpp"
#include "bundle/work.hpp"
#include "codec/chunk.hpp"

namespace welter::bundle {

struct Checksums {
  std::uint64_t stored = 0;
  std::uint64_t original = 0;
};

struct Piece {
  codec::Codec codec = codec::Codec::raw;
  std::uint32_t stored_bytes = 0;
  std::uint32_t original_bytes = 0;  ///< At most a chunk's.
  std::uint64_t stored_offset = 0;
  /// Where it goes. A piece may start before the wanted range, or end after it.
  std::int64_t output_offset = 0;
  std::optional<Checksums> checksums{};  ///< None in a file that is not packed.
};

/// Throws `Damaged` unless `stored` has the piece's checksum.
void check_stored(const Piece& piece, Bytes stored);

/// Checks the piece before and after decoding it. The result is `room`, which has the original size; without one, it
/// lasts until this thread's next call.
Bytes read_piece(const Source& source, const Piece& piece, MutableBytes room = {});

/// The part of a piece that falls in an output of `output_bytes`.
struct Overlap {
  Overlap(const Piece& piece, std::uint64_t output_bytes);

  std::uint64_t piece_offset;
  std::uint64_t output_offset;
  std::uint64_t bytes;
};

void decode_pieces(const Source& source, std::span<const Piece> pieces, MutableBytes out, Work& work);
/// For pieces that are wanted whole.
void decode_pieces(const Source& source, std::span<const Piece> pieces, const Sink& sink, Work& work);

}  // namespace welter::bundle
