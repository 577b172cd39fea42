// Decodes one chunk of the `stored` layout, as a warp or on a CPU.
#pragma once

#include "weights/stored/format.hpp"

namespace welter::stored {

/// One lane's stream. Its position stays one bit behind, so that a mask turns the next bits into an entry's offset.
class StreamReader {
 public:
  StreamReader() = default;
  WELTER_HOST_DEVICE StreamReader(const std::byte* chunk, int offset) : bytes_(chunk), position_(8 * offset - 1) {
#ifdef __CUDA_ARCH__
    bytes_ += position_ / 32 * sizeof(Word);
    low_ = load<Word>(bytes_);
    high_ = load<Word>(bytes_, 1);
#endif
  }

  /// The next four symbols, with the first in the low byte.
  WELTER_HOST_DEVICE Word read_four(const std::byte* table, int table_bytes) {
    const Word offset_mask = table_bytes - sizeof(Entry);
#ifdef __CUDA_ARCH__
    const Word first = read_pair(table, offset_mask);
    return pick_bytes(first, read_pair(table, offset_mask), 0x5410);
#else
    std::uint64_t bits = load<std::uint64_t>(bytes_ + position_ / 8) >> position_ % 8;
    Word symbols = 0;
    for (int symbol = 0; symbol < 4; ++symbol) {
      const std::byte* entry = table + (bits & offset_mask);
      bits >>= static_cast<Word>(entry[0]);
      position_ += static_cast<Word>(entry[0]);
      symbols |= static_cast<Word>(entry[1]) << 8 * symbol;
    }
    return symbols;
#endif
  }

 private:
#ifdef __CUDA_ARCH__
  __device__ __forceinline__ Word read_pair(const std::byte* table, Word offset_mask) {
    const Word bits = funnel_shift(low_, high_, position_);
    const Word first = load<Entry>(table + (bits & offset_mask));
    const Word second = load<Entry>(table + (funnel_shift(bits, 0, first) & offset_mask));
    position_ = position_ % 32 + first + second;  // The symbols land above the six bits that count.
    if ((position_ & 32) != 0) {                  // The fewer lanes load, the fewer meet in a bank.
      bytes_ += sizeof(Word);
      low_ = high_;
      high_ = load<Word>(bytes_, 1);
    }
    return pick_bytes(first, second, 0x51);
  }

  Word low_, high_;
#endif
  const std::byte* bytes_;
  Word position_;
};

/// Writes chunk `index` to its place in `out`. `tables` and `chunk` may be copies of those parts of the packed bytes.
template <int Planes>
WELTER_HOST_DEVICE void decode_chunk(const StoredInfo& info, const std::byte* tables, std::int64_t index,
                                     const std::byte* chunk, std::byte* out) {
  using Shape = ChunkShape<Planes>;
  const Shape shape(info, index);
  const auto lengths = load<StreamLengths>(chunk);
  PerLane<StreamReader> readers;
  for_lanes([&](int lane) { readers[lane] = {chunk, shape.stream_offset(lengths.units_before(lane))}; });
  out += index * kChunkBytes;
  for (int step = 0; step < shape.steps; ++step) {
    const std::byte* raw = chunk + shape.raw_offset(step);
    const std::byte* table = tables;
    PerLane<Piece> planes;
    WELTER_UNROLL
    for (int plane = 0; plane < Planes; ++plane) {
      const int first = plane * Shape::kPlaneWords;
      if (const int table_bytes = info.table_bytes[plane]; table_bytes == 0) {
        for_lanes([&](int lane) {
          const auto words = load<Words<Shape::kPlaneWords>>(raw, lane);
          WELTER_UNROLL
          for (int word = 0; word < Shape::kPlaneWords; ++word) planes[lane][first + word] = words[word];
        });
        raw += Shape::kPlaneStepBytes;
      } else {
        // Each look-up depends on the one before it, so a CPU goes from lane to lane after a few.
        WELTER_UNROLL
        for (int word = first; word < first + Shape::kPlaneWords; ++word) {
          for_lanes([&](int lane) { planes[lane][word] = readers[lane].read_four(table, table_bytes); });
        }
        table += table_bytes;
      }
    }
    for_lanes([&](int lane) {
      const Piece piece = join_planes<Planes>(planes[lane]);
      const int start = step * kStepBytes + lane * kPieceBytes;
      if (start + kPieceBytes <= shape.original_bytes) return store(out + start, 0, piece);
      WELTER_UNROLL
      for (int byte = 0; byte < kPieceBytes; ++byte) {
        if (start + byte < shape.original_bytes) out[start + byte] = static_cast<std::byte>(byte_of(piece, byte));
      }
    });
  }
}

}  // namespace welter::stored
