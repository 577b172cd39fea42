// Chunks: the unit that is coded on its own, by whichever codec makes it smallest.
#pragma once

#include "base/bytes.hpp"

namespace welter::codec {

/// The original size of every chunk but a tensor's last. At this size, tables and states cost about 0.005 bits a BF16
/// value.
inline constexpr std::size_t kChunkBytes = std::size_t{1} << 20;

/// These numbers are stored. A new codec takes the next one, and a case in `decode_chunk`.
enum class Codec : std::uint8_t { raw = 0, zstd = 1, floats = 2, ladders = 3, unchanged = 4, differences = 5 };

inline bool needs_base(Codec codec) { return codec == Codec::unchanged || codec == Codec::differences; }

struct Chunk {
  Codec codec = Codec::raw;
  Bytes stored;  ///< Never larger than the original.
};

/// What is known of a chunk's bytes. It only guides the choice of a codec: even if it is wrong, no byte changes.
struct Contents {
  std::uint32_t float_bytes = 0;  ///< 1, 2 or 4 for floats, and 0 for other data.
  std::uint32_t exponent_bits = 0;
  std::uint64_t row_values = 0;   ///< The length of a row if the values are a matrix's, or else 0.
  std::uint64_t first_value = 0;  ///< The index in the tensor of the chunk's first value.
  bool is_unknown = false;        ///< The dtype is unknown, so the encoder looks for floats itself.
};

/// `base` is empty, or as long as `original`. The result lies in `original`, or in memory that lasts until this thread
/// encodes again.
Chunk encode_chunk(Bytes original, const Contents& contents, Bytes base = {});

/// Throws `Damaged` unless the chunk gives exactly as many bytes as `original` holds. Safe on any input.
/// `base` is what the chunk was encoded with, and may be the same memory as `original`.
void decode_chunk(const Chunk& chunk, MutableBytes original, Bytes base = {});

}  // namespace welter::codec
