// The decoder of resident layouts. Every kernel runs it, and so does the CPU.
#pragma once

#include "weights/layout/codes.hpp"
#include "weights/layout/sections.hpp"

namespace welter::layout {

/// One thread's view of one tile. It needs nothing from other threads. Steps must be decoded in order, once each.
template <LayoutCode Code>
class TileDecoder {
 public:
  WELTER_HOST_DEVICE TileDecoder(const TileBytes& tile, int thread, const ThreadPalettes& palettes,
                                 const DecodeTable& table)
      : tile_(tile),
        thread_(thread),
        palettes_(palettes),
        table_(table),
        entry_(load<StripEntry>(tile.tail, thread / kLanes)),
        reader_(tile, thread) {}

  WELTER_HOST_DEVICE StepWeights decode(int step) {
    const QuadWords low = LowPlane::read(tile_.low, step, thread_);
    if (step == 0) decode_high_bytes();
    return {low, high_[step]};
  }

  /// In place of `decode`, a kernel may get the high bytes of both steps from `decode_codes`, which has no branch, and
  /// then `correct`. A verbatim strip is decoded too and the result discarded, which keeps branches out of the common
  /// path.
  WELTER_HOST_DEVICE void decode_codes() {
    const PerStep<RankedQuads> quads = read_quads();
    WELTER_UNROLL
    for (int index = 0; index < kTileSteps * kStepQuads; ++index) {
      high_[index / kStepQuads][index % kStepQuads] =
          quads[index / kStepQuads].high_bytes(index % kStepQuads, palettes_);
    }
  }

  [[nodiscard]] WELTER_HOST_DEVICE bool needs_correction() const { return entry_.needs_correction(); }

  /// Reads the tail, and for a verbatim strip the code plane again. `tile` may name other copies of them.
  WELTER_HOST_DEVICE void correct(const TileBytes& tile) {
    if (!needs_correction()) [[likely]]
      return;
    if (entry_.is_verbatim()) [[unlikely]] {
      high_ = {verbatim_high_bytes(tile, 0), verbatim_high_bytes(tile, tile.steps - 1)};
    } else {
      PatchReader patches(entry_);
      WELTER_UNROLL
      for (int step = 0; step < kTileSteps; ++step) {
        patches.apply(tile.tail, entry_.patch_rounds(step), thread_ % kLanes, high_[step]);
      }
    }
  }

  [[nodiscard]] WELTER_HOST_DEVICE const PerStep<QuadWords>& high_bytes() const { return high_; }

  /// Writes the tile into a code plane of `Target`, which can then be read with this matrix's palettes and tails.
  template <class Target>
  WELTER_HOST_DEVICE void transcode(std::byte* target_tile) {
    const auto write = [&](const auto& words_of) {
      Target::CodePlane::write(target_tile, 0, thread_, words_of(0));
      if (tile_.steps > 1) Target::CodePlane::write(target_tile, 1, thread_, words_of(1));
    };
    if constexpr (Target::kRanked) {
      if (!entry_.is_verbatim()) {
        const PerStep<RankedQuads> quads = read_quads();
        return write([&](int step) { return Target::Writer::write(step, quads[step], nullptr); });
      }
    }
    decode_high_bytes();
    write([&](int step) { return high_[step]; });
  }

 private:
  [[nodiscard]] WELTER_HOST_DEVICE PerStep<RankedQuads> read_quads() const {
    return reader_.read(tile_.tail, entry_, thread_ % kLanes, table_);
  }

  WELTER_HOST_DEVICE void decode_high_bytes() {
    decode_codes();
    correct(tile_);
  }

  [[nodiscard]] WELTER_HOST_DEVICE QuadWords verbatim_high_bytes(const TileBytes& tile, int step) const {
    const auto code = Code::CodePlane::read(tile.codes, step, thread_);
    QuadWords high;
    WELTER_UNROLL
    for (int quad = 0; quad < Code::kWords; ++quad) high[quad] = code[quad];
    WELTER_UNROLL
    for (int quad = Code::kWords; quad < kStepQuads; ++quad) {
      high[quad] = load<Word>(tile.tail, entry_.start_word() + verbatim_word(step, quad, thread_ % kLanes));
    }
    return high;
  }

  TileBytes tile_;
  int thread_;
  ThreadPalettes palettes_;
  DecodeTable table_;
  StripEntry entry_;
  typename Code::Reader reader_;
  PerStep<QuadWords> high_{};
};

template <LayoutCode Code>
requires(!Code::kRanked) class TileDecoder<Code> {
 public:
  WELTER_HOST_DEVICE TileDecoder(const TileBytes& tile, int thread, const ThreadPalettes& /*palettes*/,
                                 const DecodeTable& /*table*/)
      : tile_(tile), thread_(thread) {}

  [[nodiscard]] WELTER_HOST_DEVICE StepWeights decode(int step) const { return Code::decode(tile_, step, thread_); }

 private:
  TileBytes tile_;
  int thread_;
};

/// A decoder that reads a tile where it lies in the matrix.
template <class Code>
WELTER_HOST_DEVICE TileDecoder<Code> decoder_at(const Sections& matrix, int row_tile, int column_tile, int thread) {
  return {matrix.tile<Code>(row_tile, column_tile), thread, matrix.thread_palettes<Code>(row_tile, thread),
          matrix.table};
}

/// Decodes the weights that one of a row's threads, `part`, holds in one tile, to their columns of `out_row`.
template <class Code>
WELTER_HOST_DEVICE void decode_row_part(const Sections& matrix, int row, int column_tile, int part, Bf16* out_row) {
  const int thread = row % kTileRows / 2 * kRowThreads + part;
  auto decoder = decoder_at<Code>(matrix, row / kTileRows, column_tile, thread);
  WELTER_UNROLL
  for (int step = 0; step < kTileSteps; ++step) {
    if (step == matrix.geometry.steps_in(column_tile)) break;
    const StepWeights weights = decoder.decode(step);
    WELTER_UNROLL
    for (int quad = 0; quad < kStepQuads; ++quad) {
      WELTER_UNROLL
      for (int weight = 0; weight < 4; ++weight) {
        const int column = column_tile * kTileColumns + step * kStepColumns + column_of(thread, quad, weight);
        if (row_of(quad) == row % 2 && column < matrix.geometry.in_features) {
          out_row[column] = weights.weight(quad, weight);
        }
      }
    }
  }
}

}  // namespace welter::layout
