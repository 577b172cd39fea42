// The `stored` layout. The bytes at one place in each value form a *plane*, and a plane either has a prefix code of its
// own or is kept raw. The packed bytes are the planes' decode tables, the offsets of the chunks, and the chunks.
//
// A warp decodes a *chunk* in up to 16 steps, in each of which every lane writes a *piece* of 16 bytes. A chunk holds
// the lengths of the lanes' streams, then the raw planes of each step, and then one stream of codewords for each lane.
#pragma once

#include <algorithm>

#include "base/simt/warp.hpp"
#include "weights/stored/stored_values.hpp"

namespace welter::stored {

using namespace simt;

using Piece = Words<4>;
inline constexpr int kPieceBytes = sizeof(Piece);
inline constexpr int kStepBytes = kLanes * kPieceBytes;
inline constexpr int kChunkBytes = 16 * kStepBytes;
inline constexpr int kSymbols = 256;

/// Two codewords then fit in a register, and four tables take 16 KiB of shared memory.
inline constexpr int kMaxCodeBits = 11;

/// An entry of a decode table has the codeword's length in its low byte, and the symbol in its high byte.
using Entry = std::uint16_t;

/// A stream is a whole number of these, so that no two lanes write to one.
using StreamUnit = std::uint16_t;
inline constexpr int kUnitBits = 8 * sizeof(StreamUnit);

/// A reader may load this much past the end of a chunk.
inline constexpr int kSlackBytes = kPieceBytes;

/// Each lane's count of units, as one mask of lanes for each bit, so that population counts add them up.
struct StreamLengths {
  static constexpr int kMasks = 8;
  static_assert(kChunkBytes / kLanes * kMaxCodeBits / kUnitBits < 1 << kMasks);

  Words<kMasks> masks;

  [[nodiscard]] WELTER_HOST_DEVICE int units_before(int lane) const {
    int units = 0;
    WELTER_UNROLL
    for (int bit = 0; bit < kMasks; ++bit) units += lanes_before(masks[bit], lane) << bit;
    return units;
  }
};

WELTER_HOST_DEVICE std::int64_t chunk_count(const StoredInfo& info) {
  return ceil_div<std::int64_t>(info.original_bytes, kChunkBytes);
}

WELTER_HOST_DEVICE int original_bytes_of(const StoredInfo& info, std::int64_t chunk) {
  return static_cast<int>(std::min<std::int64_t>(info.original_bytes - chunk * kChunkBytes, +kChunkBytes));
}

/// The offsets of the chunks follow the tables. There is one more than there are chunks, and each counts pieces.
WELTER_HOST_DEVICE int all_table_bytes(const StoredInfo& info) {
  return info.table_bytes[0] + info.table_bytes[1] + info.table_bytes[2] + info.table_bytes[3];
}

WELTER_HOST_DEVICE std::int64_t chunk_offset(const StoredView& values, std::int64_t chunk) {
  return std::int64_t{kPieceBytes} * load<Word>(values.data + all_table_bytes(values.info) + chunk * sizeof(Word));
}

/// Where the parts of one chunk lie, for values of `Planes` bytes.
template <int Planes>
struct ChunkShape {
  static constexpr int kPlaneWords = kPieceBytes / sizeof(Word) / Planes;  ///< What one plane has of a piece.
  static constexpr int kPlaneStepBytes = kStepBytes / Planes;

  int original_bytes;
  int steps;
  int raw_step_bytes = 0;

  WELTER_HOST_DEVICE ChunkShape(const StoredInfo& info, std::int64_t chunk)
      : original_bytes(original_bytes_of(info, chunk)), steps(ceil_div(original_bytes, +kStepBytes)) {
    WELTER_UNROLL
    for (int plane = 0; plane < Planes; ++plane) raw_step_bytes += info.table_bytes[plane] == 0 ? kPlaneStepBytes : 0;
  }

  [[nodiscard]] WELTER_HOST_DEVICE int raw_offset(int step) const {
    return static_cast<int>(sizeof(StreamLengths)) + step * raw_step_bytes;
  }
  [[nodiscard]] WELTER_HOST_DEVICE int stream_offset(int units_before) const {
    return raw_offset(steps) + units_before * static_cast<int>(sizeof(StreamUnit));
  }
};

WELTER_HOST_DEVICE Word byte_of(const Piece& piece, int byte) { return piece[byte / 4] >> byte % 4 * 8 & 0xff; }

/// Sorts the bytes of a piece by their plane.
template <int Planes>
WELTER_HOST_DEVICE Piece split_planes(const Piece& values) {
  if constexpr (Planes == 1) {
    return values;
  } else {
    return split_planes<Planes / 2>(
        {{pick_bytes(values[0], values[1], 0x6420), pick_bytes(values[2], values[3], 0x6420),
          pick_bytes(values[0], values[1], 0x7531), pick_bytes(values[2], values[3], 0x7531)}});
  }
}

template <int Planes>
WELTER_HOST_DEVICE Piece join_planes(const Piece& planes) {
  if constexpr (Planes == 1) {
    return planes;
  } else {
    return join_planes<Planes / 2>(
        {{pick_bytes(planes[0], planes[2], 0x5140), pick_bytes(planes[0], planes[2], 0x7362),
          pick_bytes(planes[1], planes[3], 0x5140), pick_bytes(planes[1], planes[3], 0x7362)}});
  }
}

/// Calls `body.template operator()<Planes>()` for values of this size.
template <class Body>
void with_planes(const StoredInfo& info, const Body& body) {
  if (info.value_bytes == 1) body.template operator()<1>();
  if (info.value_bytes == 2) body.template operator()<2>();
  if (info.value_bytes == 4) body.template operator()<4>();
}

}  // namespace welter::stored
