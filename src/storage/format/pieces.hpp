// Pieces: runs of stored bytes that are checked and decoded on their own. Everything is read back as a list of them.
#pragma once

#include <memory>
#include <optional>

#include "base/file.hpp"
#include "base/work.hpp"
#include "storage/codec/chunk.hpp"

namespace welter::storage {

struct Checksums {
  std::uint64_t stored = 0;
  std::uint64_t original = 0;
};

struct Piece {
  const Source* source = nullptr;
  codec::Codec codec = codec::Codec::raw;
  std::uint32_t stored_bytes = 0;
  std::uint32_t original_bytes = 0;  ///< At most `kChunkBytes`.
  std::uint64_t stored_offset = 0;
  /// Where its bytes go in the output. A piece may start before the wanted range, or end after it.
  std::int64_t output_offset = 0;
  std::optional<Checksums> checksums{};  ///< None in a file that is not packed.
  /// Whose file `source` is. Damage in another than the one being read is reported under that other's name.
  enum class Owner : std::uint8_t { self, neighbour, base } owner = Owner::self;
  std::shared_ptr<const Piece> base{};  ///< The chunk that its codec starts from, which may be longer or shorter.
};

/// Throws `Damaged` unless `stored` has the piece's checksum.
void check_stored(const Piece& piece, Bytes stored);

/// Checks the piece before and after decoding it. The result is `room`, which has the original size; without one, it
/// lasts until this thread's next call.
Bytes read_piece(const Piece& piece, MutableBytes room = {});

/// The part of a piece that falls in an output of `output_bytes`.
struct Overlap {
  Overlap(const Piece& piece, std::uint64_t output_bytes);

  std::uint64_t piece_offset;
  std::uint64_t output_offset;
  std::uint64_t bytes;
};

void decode_pieces(std::span<const Piece> pieces, MutableBytes out, Work& work);
/// For an output of `output_bytes`. If the work is in order, so are the calls of `sink`.
void decode_pieces(std::span<const Piece> pieces, std::uint64_t output_bytes, const Sink& sink, Work& work);

/// Throws the error for damage in a piece, which is `damage` itself unless the piece is another file's.
[[noreturn]] void throw_damage_in(const Piece& piece, const Damaged& damage);

}  // namespace welter::storage
