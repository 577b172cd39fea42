// Counts, measures and writes one chunk of the `stored` layout, as a warp or on a CPU.
#pragma once

#include "weights/stored/format.hpp"

namespace welter::stored {

struct Codeword {
  std::uint16_t bits;  ///< The first bit is the lowest.
  std::uint16_t length;
};

/// What the steps of encoding share. All of it is on the device that encodes.
struct Encoding {
  StoredInfo info;
  const std::byte* original = nullptr;
  std::uint64_t* counts = nullptr;      ///< `kSymbols` for each plane.
  const Codeword* codewords = nullptr;  ///< `kSymbols` for each plane. Those of a raw plane have no bits.
  Word* chunk_pieces = nullptr;         ///< The size of each chunk.
  std::byte* packed = nullptr;
};

template <int Planes>
class ChunkEncoder {
 public:
  WELTER_HOST_DEVICE ChunkEncoder(const Encoding& encoding, std::int64_t index)
      : encoding_(encoding), index_(index), shape_(encoding.info, index) {}

  /// Calls `visit(plane * kSymbols + symbol)` for each of a lane's bytes, in the order of its stream.
  template <class Visit>
  WELTER_HOST_DEVICE void for_symbols(int lane, const Visit& visit) const {
    for (int step = 0; step < shape_.steps; ++step) {
      const Piece planes = planes_of(step, lane);
      WELTER_UNROLL
      for (int byte = 0; byte < kPieceBytes; ++byte)
        visit(byte * Planes / kPieceBytes * kSymbols + byte_of(planes, byte));
    }
  }

  WELTER_HOST_DEVICE void measure() const {
    const int end = shape_.stream_offset(sum_over_lanes([&](int lane) { return units_of(lane); }));
    encoding_.chunk_pieces[index_] = ceil_div(end, +kPieceBytes);
  }

  /// The offsets of the chunks must be in place.
  WELTER_HOST_DEVICE void write() const {
    std::byte* chunk = encoding_.packed + chunk_offset({encoding_.info, encoding_.packed}, index_);
    PerLane<int> units;
    for_lanes([&](int lane) { units[lane] = units_of(lane); });
    StreamLengths lengths;
    WELTER_UNROLL
    for (int bit = 0; bit < StreamLengths::kMasks; ++bit) {
      lengths.masks[bit] = lanes_where([&](int lane) { return (units[lane] >> bit & 1) != 0; });
    }
    for_lanes([&](int lane) {
      if (lane == 0) store(chunk, 0, lengths);
      int end = write_lane(lane, chunk, shape_.stream_offset(lengths.units_before(lane)));
      for (; lane == kLanes - 1 && end % kPieceBytes != 0; ++end) chunk[end] = {};
    });
  }

 private:
  using Shape = ChunkShape<Planes>;

  /// Zeros fill the last step.
  [[nodiscard]] WELTER_HOST_DEVICE Piece planes_of(int step, int lane) const {
    const int start = step * kStepBytes + lane * kPieceBytes;
    const std::byte* bytes = encoding_.original + index_ * kChunkBytes;
    if (start + kPieceBytes <= shape_.original_bytes) return split_planes<Planes>(load<Piece>(bytes + start));
    Piece piece{};
    WELTER_UNROLL
    for (int byte = 0; byte < kPieceBytes; ++byte) {
      if (start + byte < shape_.original_bytes)
        piece[byte / 4] |= static_cast<Word>(bytes[start + byte]) << byte % 4 * 8;
    }
    return split_planes<Planes>(piece);
  }

  [[nodiscard]] WELTER_HOST_DEVICE int units_of(int lane) const {
    int bits = 0;
    for_symbols(lane, [&](int symbol) { bits += encoding_.codewords[symbol].length; });
    return ceil_div(bits, +kUnitBits);
  }

  /// Returns where the lane's stream ends.
  WELTER_HOST_DEVICE int write_lane(int lane, std::byte* chunk, int offset) const {
    const Codeword* codewords = encoding_.codewords;
    std::uint64_t waiting = 0;
    int waiting_bits = 0;
    const auto flush_to = [&](int most_bits) {
      for (; waiting_bits > most_bits; waiting_bits -= kUnitBits, waiting >>= kUnitBits) {
        store(chunk + offset, 0, static_cast<StreamUnit>(waiting));
        offset += sizeof(StreamUnit);
      }
    };
    for (int step = 0; step < shape_.steps; ++step) {
      const Piece planes = planes_of(step, lane);
      std::byte* raw = chunk + shape_.raw_offset(step);
      WELTER_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int plane = word / Shape::kPlaneWords;
        if (encoding_.info.table_bytes[plane] == 0) {
          store(raw, lane * Shape::kPlaneWords + word % Shape::kPlaneWords, planes[word]);
          if ((word + 1) % Shape::kPlaneWords == 0) raw += Shape::kPlaneStepBytes;
          continue;
        }
        WELTER_UNROLL
        for (int byte = 0; byte < 4; ++byte) {
          const Codeword codeword = codewords[plane * kSymbols + byte_of(planes, 4 * word + byte)];
          waiting |= std::uint64_t{codeword.bits} << waiting_bits;
          waiting_bits += codeword.length;
        }
        flush_to(kUnitBits - 1);
      }
    }
    flush_to(0);
    return offset;
  }

  const Encoding& encoding_;
  std::int64_t index_;
  Shape shape_;
};

}  // namespace welter::stored
