// The one encoder of resident layouts, a warp's work at a time. The CPU and a GPU produce the same bytes with it.
#pragma once

#include "layout/codes.hpp"
#include "layout/sections.hpp"

namespace welter::layout {

/// What measuring a strip finds.
struct StripSize {
  std::uint16_t tail_words = 0;
  std::uint16_t patches : 15 = 0;
  std::uint16_t verbatim : 1 = 0;
};

/// The memory of one encoding, all on one device. Each pass fills in what the next one reads.
struct EncodeJob {
  Layout layout = Layout::dense;
  Geometry geometry;
  const Bf16* weights = nullptr;
  std::byte* palettes = nullptr;  ///< A RowPalette for each row, and for the rows that pad the last tile.
  std::byte* blocks = nullptr;    ///< Every BlockGroup.
  const Codeword* codebook = nullptr;
  StripSize* strip_sizes = nullptr;
  const Word* tail_offsets = nullptr;
  std::byte* low = nullptr;
  std::byte* codes = nullptr;
  std::byte* tails = nullptr;  ///< Zeroed before strips are written.

  [[nodiscard]] WELTER_HOST_DEVICE int padded_rows() const { return geometry.row_tiles() * kTileRows; }
  [[nodiscard]] WELTER_HOST_DEVICE std::int64_t strips() const { return geometry.tiles() * kStrips; }
};

WELTER_HOST_DEVICE int class_of(Bf16 weight) { return weight >> 8 & (kClasses - 1); }

/// Stores a row's palette, given how often each class occurs in it. Ties go to the lower class.
WELTER_HOST_DEVICE void write_palette(const EncodeJob& job, int row, const int* class_counts) {
  std::uint64_t palette = 0;
  Word previous = ~0U;
  for (int rank = 0; rank < kRanks; ++rank) {
    previous = max_over_lanes([&](int lane) {
      int best = 0;
      for (int candidate = lane; candidate < kClasses; candidate += kLanes) {
        const int key = std::min(class_counts[candidate], (1 << 24) - 1) * kClasses + (kClasses - 1 - candidate);
        if (static_cast<Word>(key) < previous) best = std::max(best, key);
      }
      return best;
    });
    palette |= std::uint64_t{kClasses - 1 - previous % kClasses} << 8 * rank;
  }
  for_lanes([&](int lane) {
    if (lane == 0) store(job.palettes, row, palette);
  });
}

/// One strip of the dense matrix, as its lanes see it.
template <class Code>
class StripSource {
 public:
  WELTER_HOST_DEVICE StripSource(const EncodeJob& encode_job, std::int64_t strip_index)
      : job(encode_job),
        strip(static_cast<int>(strip_index % kStrips)),
        row_tile(static_cast<int>(strip_index / kStrips % job.geometry.row_tiles())),
        column_tile(static_cast<int>(strip_index / kStrips / job.geometry.row_tiles())),
        steps(job.geometry.steps_in(column_tile)) {}

  [[nodiscard]] WELTER_HOST_DEVICE int thread(int lane) const { return strip * kLanes + lane; }

  [[nodiscard]] WELTER_HOST_DEVICE ThreadPalettes palettes(int lane) const {
    if constexpr (Code::kRanked) {
      return load<ThreadPalettes>(job.palettes, first_row(lane) / 2);
    } else {
      return {};
    }
  }

  /// Padding is the row's commonest class over a zero low byte. That is the cheapest value to code, and it is finite,
  /// so that it vanishes against the zeros that pad the activations.
  [[nodiscard]] WELTER_HOST_DEVICE StepWeights weights(int lane, int step, const ThreadPalettes& padding) const {
    const int first_column = column_tile * kTileColumns + step * kStepColumns;
    StepWeights weights{};
    WELTER_UNROLL
    for (int quad = 0; quad < kStepQuads; ++quad) {
      const int row = first_row(lane) + row_of(quad);
      WELTER_UNROLL
      for (int weight = 0; weight < 4; ++weight) {
        const int column = first_column + column_of(lane, quad, weight);
        const Word value = row < job.geometry.out_features && column < job.geometry.in_features
                               ? job.weights[std::int64_t{row} * job.geometry.in_features + column]
                               : (padding[2 * row_of(quad)] & 0xff) << 8;
        weights.low[quad] |= (value & 0xff) << 8 * weight;
        weights.high[quad] |= value >> 8 << 8 * weight;
      }
    }
    return weights;
  }

  /// Writes a lane's step into both planes.
  template <int Count>
  WELTER_HOST_DEVICE void write_planes(int lane, int step, const QuadWords& low, const Words<Count>& code) const {
    const std::int64_t first_step = job.geometry.step_index(row_tile, column_tile);
    LowPlane::write(job.low + first_step * LowPlane::kStepBytes, step, thread(lane), low);
    Code::CodePlane::write(job.codes + first_step * Code::CodePlane::kStepBytes, step, thread(lane), code);
  }

  const EncodeJob& job;
  const int strip;
  const int row_tile;
  const int column_tile;
  const int steps;

 private:
  [[nodiscard]] WELTER_HOST_DEVICE int first_row(int lane) const {
    return row_tile * kTileRows + first_row_of(thread(lane));
  }
};

/// Calls `count` with the symbol of every quad of a strip.
template <class Count>
WELTER_HOST_DEVICE void for_symbols(const EncodeJob& job, std::int64_t strip_index, const Count& count) {
  const StripSource<HuffmanCode> source(job, strip_index);
  for_lanes([&](int lane) {
    const ThreadPalettes palettes = source.palettes(lane);
    for (int step = 0; step < source.steps; ++step) {
      const StepWeights weights = source.weights(lane, step, palettes);
      WELTER_UNROLL
      for (int quad = 0; quad < kStepQuads; ++quad) count(symbol_of(find_ranks(weights.high[quad], palettes, quad)));
    }
  });
}

/// Codes one strip of a ranked layout on construction; can then report its size, or write it.
template <class Code>
class StripEncoder {
 public:
  WELTER_HOST_DEVICE StripEncoder(const EncodeJob& job, std::int64_t strip_index)
      : source_(job, strip_index), pool_(code_lanes()) {
    WELTER_UNROLL
    for (int step = 0; step < kTileSteps; ++step) {
      const auto misses = [&](int lane) { return count_ones(lanes_[lane][step].missed); };
      rounds_[step] = max_over_lanes(misses);
      patches_ += sum_over_lanes(misses);
    }
  }

  [[nodiscard]] WELTER_HOST_DEVICE StripSize size() const {
    if (is_verbatim()) return {(kStepQuads - Code::kWords) * kTileSteps * kLanes, 0, 1};
    return {static_cast<std::uint16_t>(pool_.words() + patch_words()), static_cast<std::uint16_t>(patches_), 0};
  }

  WELTER_HOST_DEVICE void write() {
    const EncodeJob& job = source_.job;
    const std::int64_t tile = job.geometry.tile_index(source_.row_tile, source_.column_tile);
    std::byte* tail = job.tails + std::int64_t{job.tail_offsets[tile]} * kTailUnitBytes;
    int first_word = (kDirectoryBytes + Code::kHeaderBytes) / 4;
    for (int strip = 0; strip < source_.strip; ++strip)
      first_word += job.strip_sizes[tile * kStrips + strip].tail_words;

    const StripEntry entry = is_verbatim() ? write_verbatim(tail, first_word) : write_coded(tail, first_word);
    for_lanes([&](int lane) {
      if (lane == 0) store(tail, source_.strip, entry);
    });
  }

 private:
  /// Beyond this, about one weight in ten is patched: the strip saves little, and is slow to decode.
  static constexpr int kMostPatchWords = 128;

  struct CodedStep {
    StepWeights weights;
    Words<Code::kWords> code;
    Word missed;  // Bit 4 * quad + weight is set where the code decodes to another high byte.
  };

  WELTER_HOST_DEVICE PerLane<typename Code::Writer>& code_lanes() {
    for_lanes([&](int lane) {
      WELTER_UNROLL
      for (int step = 0; step < kTileSteps; ++step) {
        lanes_[lane][step].missed = 0;
        if (step < source_.steps) code_step(lane, step, lanes_[lane][step]);
      }
    });
    return writers_;
  }

  WELTER_HOST_DEVICE void code_step(int lane, int step, CodedStep& coded) {
    const ThreadPalettes palettes = source_.palettes(lane);
    coded.weights = source_.weights(lane, step, palettes);
    RankedQuads quads{{}, coded.weights.high};
    WELTER_UNROLL
    for (int quad = 0; quad < kStepQuads; ++quad) quads.ranks[quad] = find_ranks(quads.signs[quad], palettes, quad);
    coded.code = writers_[lane].write(step, quads, source_.job.codebook);
    WELTER_UNROLL
    for (int quad = 0; quad < kStepQuads; ++quad) {
      const Word differences = coded.weights.high[quad] ^ quads.high_bytes(quad, palettes);
      // The sum sets the top bit of each byte that is not zero, and the product gathers those four bits.
      const Word differs = (differences + ~kSignBits) & kSignBits;
      coded.missed |= differs * 0x00204081 >> 28 << 4 * quad;
    }
  }

  [[nodiscard]] WELTER_HOST_DEVICE int patch_words() const { return rounds_[0] + rounds_[1] + ceil_div(patches_, 2); }
  [[nodiscard]] WELTER_HOST_DEVICE bool is_verbatim() const { return patch_words() > kMostPatchWords; }

  WELTER_HOST_DEVICE StripEntry write_verbatim(std::byte* tail, int start_word) {
    for_lanes([&](int lane) {
      for (int step = 0; step < source_.steps; ++step) {
        const StepWeights& weights = lanes_[lane][step].weights;
        source_.write_planes(lane, step, weights.low, weights.high);
        for (int quad = Code::kWords; quad < kStepQuads; ++quad) {
          store(tail, start_word + verbatim_word(step, quad, lane), weights.high[quad]);
        }
      }
    });
    return StripEntry::verbatim(start_word);
  }

  WELTER_HOST_DEVICE StripEntry write_coded(std::byte* tail, int first_word) {
    const int start_word = first_word + pool_.words();
    pool_.write(writers_, tail, source_.strip, start_word);
    const StripEntry entry = StripEntry::coded(start_word, rounds_[0], rounds_[1], pool_.floor);
    int next_mask = start_word;
    int next_patch = entry.first_patch();
    for (int step = 0; step < source_.steps; ++step) {
      for_lanes(
          [&](int lane) { source_.write_planes(lane, step, lanes_[lane][step].weights.low, lanes_[lane][step].code); });
      for (int round = 0; round < rounds_[step]; ++round) {
        const Word lanes = lanes_where([&](int lane) { return lanes_[lane][step].missed != 0; });
        for_lanes([&](int lane) {
          if (lane == 0) store(tail, next_mask, lanes);
          if ((lanes >> lane & 1) == 0) return;
          store(tail, next_patch + lanes_before(lanes, lane), take_patch(lanes_[lane][step]));
        });
        ++next_mask;
        next_patch += count_ones(lanes);
      }
    }
    return entry;
  }

  WELTER_HOST_DEVICE static Patch take_patch(CodedStep& coded) {
    const int position = lowest_one(coded.missed);
    coded.missed &= coded.missed - 1;
    return Patch::of(position / 4, position % 4, coded.weights.high[position / 4] >> 8 * (position % 4) & 0xff);
  }

  StripSource<Code> source_;
  PerLane<CodedStep[kTileSteps]> lanes_;
  PerLane<typename Code::Writer> writers_{};
  typename Code::Pool pool_;
  int rounds_[kTileSteps] = {};
  int patches_ = 0;
};

template <class Code>
WELTER_HOST_DEVICE void measure_strip(const EncodeJob& job, std::int64_t strip_index) {
  if constexpr (Code::kRanked) {
    const StripSize size = StripEncoder<Code>(job, strip_index).size();
    for_lanes([&](int lane) {
      if (lane == 0) job.strip_sizes[strip_index] = size;
    });
  }
}

template <class Code>
WELTER_HOST_DEVICE void write_strip(const EncodeJob& job, std::int64_t strip_index) {
  if constexpr (Code::kRanked) {
    StripEncoder<Code>(job, strip_index).write();
  } else {
    const StripSource<Code> source(job, strip_index);
    for_lanes([&](int lane) {
      for (int step = 0; step < source.steps; ++step) {
        const StepWeights weights = source.weights(lane, step, {});
        source.write_planes(lane, step, weights.low, weights.high);
      }
    });
  }
}

}  // namespace welter::layout
