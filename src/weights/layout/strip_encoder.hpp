// The encoder of resident layouts, which works on one warp's strip at a time. It produces the same bytes on the CPU and
// on a GPU.
#pragma once

#include "weights/layout/codes.hpp"
#include "weights/layout/sections.hpp"

namespace welter::layout {

WELTER_HOST_DEVICE int class_of(Bf16 weight) { return weight >> 8 & (kClasses - 1); }

/// Stores a row's palette, given how often each class occurs in it. Ties go to the lower class.
WELTER_HOST_DEVICE void write_palette(const EncodeArrays& arrays, int row, const int* class_counts) {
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
    if (lane == 0) store(arrays.palettes, row, palette);
  });
}

/// Calls `count` with the symbol of every quad of a strip.
template <class Count>
WELTER_HOST_DEVICE void for_symbols(const EncodeArrays& arrays, std::int64_t strip_index, const Count& count) {
  const StripSource<HuffmanCode> source(arrays, strip_index);
  for_lanes([&](int lane) {
    const ThreadPalettes palettes = source.palettes(lane);
    for (int step = 0; step < source.steps; ++step) {
      const StepWeights weights = source.weights(lane, step, palettes);
      WELTER_UNROLL
      for (int quad = 0; quad < kStepQuads; ++quad) count(symbol_of(find_ranks(weights.high[quad], palettes, quad)));
    }
  });
}

/// Encodes one strip of a ranked layout on construction. It can then report the size of the strip, or write it.
template <RankedCode Code>
class StripEncoder {
 public:
  WELTER_HOST_DEVICE StripEncoder(const EncodeArrays& arrays, std::int64_t strip_index)
      : source_(arrays, strip_index), pool_(code_lanes()) {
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
    const EncodeArrays& arrays = source_.arrays;
    const std::int64_t tile = arrays.geometry.tile_index(source_.row_tile, source_.column_tile);
    std::byte* tail = arrays.tails + std::int64_t{arrays.tail_offsets[tile]} * kTailUnitBytes;
    int first_word = (kDirectoryBytes + Code::kTailHeaderBytes) / 4;
    for (int strip = 0; strip < source_.strip; ++strip)
      first_word += arrays.strip_sizes[tile * kStrips + strip].tail_words;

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
    coded.code = writers_[lane].write(step, quads, source_.arrays.codebook);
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

template <LayoutCode Code>
WELTER_HOST_DEVICE void measure_strip(const EncodeArrays& arrays, std::int64_t strip_index) {
  if constexpr (Code::kRanked) {
    const StripSize size = StripEncoder<Code>(arrays, strip_index).size();
    for_lanes([&](int lane) {
      if (lane == 0) arrays.strip_sizes[strip_index] = size;
    });
  } else if constexpr (HasTileHeaders<Code>) {
    Code::measure_strip(StripSource<Code>(arrays, strip_index));
  }
}

template <LayoutCode Code>
WELTER_HOST_DEVICE void write_strip(const EncodeArrays& arrays, std::int64_t strip_index) {
  if constexpr (Code::kRanked) {
    StripEncoder<Code>(arrays, strip_index).write();
  } else {
    Code::write_strip(StripSource<Code>(arrays, strip_index));
  }
}

}  // namespace welter::layout
