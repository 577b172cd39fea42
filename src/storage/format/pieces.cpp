#include "storage/format/pieces.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "storage/codec/dispatch.hpp"

namespace welter::storage {

namespace {

/// A chain of bases is decoded from its far end, each over the one before, so any length takes the same memory.
Bytes decode(const Piece& piece, MutableBytes room) {  // NOLINT(misc-no-recursion): no deeper than kMaxChainRead.
  thread_local std::vector<std::byte> stored_scratch;
  thread_local std::vector<std::byte> original_scratch;
  const bool is_raw = piece.codec == codec::Codec::raw;
  if (is_raw && !room.empty()) {
    piece.source->read(piece.stored_offset, room);
    check_stored(piece, room);
    return room;
  }
  const auto scratch = [](std::size_t bytes) { return scratch_of(original_scratch, bytes); };
  Bytes base;
  if (piece.base) {
    // At its full size first, so that it does not move while a longer base is read into it.
    const MutableBytes whole = scratch(codec::kChunkBytes);
    read_piece(*piece.base, whole.first(piece.base->original_bytes));
    std::ranges::fill(
        whole.first(piece.original_bytes).subspan(std::min(piece.base->original_bytes, piece.original_bytes)),
        std::byte{0});
    base = whole.first(piece.original_bytes);
  }
  const Bytes stored = piece.source->view(piece.stored_offset, piece.stored_bytes, stored_scratch);
  check_stored(piece, stored);
  if (is_raw) return stored;
  if (room.empty()) room = scratch(piece.original_bytes);
  codec::decode_chunk({piece.codec, stored}, room, base);
  expect(!piece.checksums || codec::checksum(room) == piece.checksums->original,
         "a chunk does not decode to the bytes that were packed");
  return room;
}

}  // namespace

void throw_damage_in(const Piece& piece, const Damaged& damage) {
  if (piece.owner == Piece::Owner::self) throw damage;
  throw Error(fmt::format("{} is damaged{}: {}", piece.source->name(),
                          piece.owner == Piece::Owner::base ? ", or is not of the base that was packed against" : "",
                          damage.what()));
}

void check_stored(const Piece& piece, Bytes stored) {
  if (!piece.checksums || codec::checksum(stored) == piece.checksums->stored) return;
  throw_damage_in(
      piece, Damaged(fmt::format("the {} bytes at offset {} fail their checksum", stored.size(), piece.stored_offset)));
}

Bytes read_piece(const Piece& piece, MutableBytes room) {  // NOLINT(misc-no-recursion)
  try {
    return decode(piece, room);
  } catch (const Damaged& damage) {
    throw_damage_in(piece, damage);
  }
}

Overlap::Overlap(const Piece& piece, std::uint64_t output_bytes)
    : piece_offset(std::max<std::int64_t>(-piece.output_offset, 0)),
      output_offset(std::max<std::int64_t>(piece.output_offset, 0)),
      bytes(std::min(piece.original_bytes - piece_offset, output_bytes - output_offset)) {}

void decode_pieces(std::span<const Piece> pieces, MutableBytes out, Work& work) {
  work.for_each(pieces.size(), [&](std::size_t index) {
    const Piece& piece = pieces[index];
    const Overlap overlap(piece, out.size());
    const MutableBytes wanted = out.subspan(overlap.output_offset, overlap.bytes);
    const Bytes original = read_piece(piece, overlap.bytes == piece.original_bytes ? wanted : MutableBytes());
    if (original.data() != wanted.data()) {
      std::ranges::copy(original.subspan(overlap.piece_offset, overlap.bytes), wanted.begin());
    }
    work.advance(overlap.bytes);
  });
}

void decode_pieces(std::span<const Piece> pieces, std::uint64_t output_bytes, const Sink& sink, Work& work) {
  Turns turns;
  work.for_each(pieces.size(), [&](std::size_t index) {
    try {
      const Overlap overlap(pieces[index], output_bytes);
      const Bytes wanted = read_piece(pieces[index]).subspan(overlap.piece_offset, overlap.bytes);
      if (work.is_in_order) {
        turns.take(index, [&] { sink(overlap.output_offset, wanted); });
      } else {
        sink(overlap.output_offset, wanted);
      }
      work.advance(overlap.bytes);
    } catch (...) {
      turns.abandon();
      throw;
    }
  });
}

}  // namespace welter::storage
