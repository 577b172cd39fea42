// Chunks: the unit that is coded on its own, by whichever codec makes it smallest.
#pragma once

#include "codec/bytes.hpp"

namespace welter::codec {

/// The original size of every chunk but a tensor's last. Here tables and states cost about 0.005 bits a BF16 value.
inline constexpr std::size_t kChunkBytes = std::size_t{1} << 20;

/// These numbers are stored. A new codec takes the next one, and a case in `decode_chunk`.
enum class Codec : std::uint8_t { raw = 0, zstd = 1, floats = 2 };

struct Chunk {
  Codec codec = Codec::raw;
  Bytes stored;  ///< Never larger than the original.
};

/// `float_bytes` is the size of the floats in `original` (1, 2 or 4), or 0 for other data. The result lies in
/// `original`, or in memory that lasts until this thread encodes again.
Chunk encode_chunk(Bytes original, std::uint32_t float_bytes);

/// Throws `Damaged` unless the chunk gives exactly as many bytes as `original` holds. Safe on any input.
void decode_chunk(const Chunk& chunk, MutableBytes original);

}  // namespace welter::codec
