#include "bundle/pieces.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "codec/dispatch.hpp"

namespace welter::bundle {

void check_stored(const Piece& piece, Bytes stored) {
  if (!piece.checksums || codec::checksum(stored) == piece.checksums->stored) return;
  throw codec::Damaged(
      fmt::format("the {} bytes at offset {} fail their checksum", stored.size(), piece.stored_offset));
}

Bytes read_piece(const Source& source, const Piece& piece, MutableBytes room) {
  thread_local std::vector<std::byte> stored_scratch;
  thread_local std::vector<std::byte> original_scratch;
  const bool is_raw = piece.codec == codec::Codec::raw;
  if (is_raw && !room.empty()) {
    source.read(piece.stored_offset, room);
    check_stored(piece, room);
    return room;
  }
  const Bytes stored = source.view(piece.stored_offset, piece.stored_bytes, stored_scratch);
  check_stored(piece, stored);
  if (is_raw) return stored;
  if (room.empty()) room = codec::scratch_of(original_scratch, piece.original_bytes);
  codec::decode_chunk({piece.codec, stored}, room);
  codec::expect(!piece.checksums || codec::checksum(room) == piece.checksums->original,
                "a chunk does not decode to the bytes that were packed");
  return room;
}

Overlap::Overlap(const Piece& piece, std::uint64_t output_bytes)
    : piece_offset(std::max<std::int64_t>(-piece.output_offset, 0)),
      output_offset(std::max<std::int64_t>(piece.output_offset, 0)),
      bytes(std::min(piece.original_bytes - piece_offset, output_bytes - output_offset)) {}

void decode_pieces(const Source& source, std::span<const Piece> pieces, MutableBytes out, Work& work) {
  work.for_each(pieces.size(), [&](std::size_t index) {
    const Piece& piece = pieces[index];
    const Overlap overlap(piece, out.size());
    const MutableBytes wanted = out.subspan(overlap.output_offset, overlap.bytes);
    const Bytes original = read_piece(source, piece, overlap.bytes == piece.original_bytes ? wanted : MutableBytes());
    if (original.data() != wanted.data()) {
      std::ranges::copy(original.subspan(overlap.piece_offset, overlap.bytes), wanted.begin());
    }
    work.advance(overlap.bytes);
  });
}

void decode_pieces(const Source& source, std::span<const Piece> pieces, const Sink& sink, Work& work) {
  work.for_each(pieces.size(), [&](std::size_t index) {
    sink(pieces[index].output_offset, read_piece(source, pieces[index]));
    work.advance(pieces[index].original_bytes);
  });
}

}  // namespace welter::bundle
