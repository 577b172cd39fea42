// The `huffman` layout: signs as they are, and one codeword for the four ranks of each quad.
//
// The first 32 bits of a step's codewords are in the code plane, where a lane finds them with no search and no bank
// conflict. The rest is in its strip's *pool*, in the tail. There the lane has one *origin*: the first step's bits run
// forwards from it and the second's backwards. So one stored position gives two streams, decoded side by side.
#pragma once

#include "weights/layout/code.hpp"

namespace welter::layout {

/// The distance from each lane's origin up to the previous lane's, or for lane 0 up to the pool's end. A distance in
/// bits is the strip's floor plus four times a 4-bit number. The numbers are stored as four lane masks, one for each
/// bit, so that population counts add them up with no shuffle.
struct PoolDistances {
  static constexpr int kUnitBits = 4;
  static constexpr int kMasks = 4;
  static constexpr int kRangeBits = kUnitBits * ((1 << kMasks) - 1);

  Words<kMasks> masks;

  /// How far before the pool's end a lane's origin is.
  [[nodiscard]] WELTER_HOST_DEVICE int bits_through(int lane, int floor) const {
    int units = 0;
    WELTER_UNROLL
    for (int bit = 0; bit < kMasks; ++bit) units += count_ones(masks[bit] & ((2U << lane) - 1)) << bit;
    return (lane + 1) * floor + units * kUnitBits;
  }
};

struct HuffmanCode {
  static constexpr Layout kLayout = Layout::huffman;
  static constexpr std::string_view kName = "huffman";
  static constexpr bool kRanked = true;
  static constexpr bool kHasTails = true;
  static constexpr bool kHasTable = true;
  static constexpr int kTailHeaderBytes = kStrips * sizeof(PoolDistances);
  static constexpr int kWords = 2;  // One word holds the signs, and the other the first code bits.
  using CodePlane = Plane<kWords>;

  class Reader {
   public:
    WELTER_HOST_DEVICE Reader(const TileBytes& tile, int thread)
        : distances_(load<PoolDistances>(tile.tail + kDirectoryBytes, thread / kLanes)),
          codes_(CodePlane::read_tile(tile.codes, tile.steps, thread)) {}

    /// Each table look-up depends on the one before it. Decoding both steps together hides that latency.
    [[nodiscard]] WELTER_HOST_DEVICE PerStep<RankedQuads> read(const std::byte* tail, StripEntry entry, int lane,
                                                               const DecodeTable& table) const {
      const int origin = 32 * entry.start_word() - distances_.bits_through(lane, entry.pool_floor());
      const auto pool_word = [&](int index) {
        const std::byte* words = tail + sizeof(Word) * (static_cast<Word>(origin) / 32);
        return funnel_shift(load<Word>(words, index), load<Word>(words, index + 1), origin);
      };
      Stream streams[] = {{codes_[0][1], pool_word(0), pool_word(1)},
                          {codes_[1][1], reversed(pool_word(-1)), reversed(pool_word(-2))}};
      PerStep<RankedQuads> quads;
      WELTER_UNROLL
      for (int quad = 0; quad < kStepQuads; ++quad) {
        WELTER_UNROLL
        for (int step = 0; step < kTileSteps; ++step) {
          QuadWords& ranks = quads[step].ranks;
          if (quad % 2 == 0) streams[step].read_pair(table, ranks[quad], ranks[quad + 1]);
          ranks[quad] >>= 16;
          quads[step].signs[quad] = codes_[step][0] << quad;
        }
      }
      return quads;
    }

   private:
    struct Stream {
      Word first, second, third;

      /// Two codewords always fit in `first`, so the three registers are shifted once for each pair. Adding two whole
      /// entries gives the sum of their lengths in the low bits.
      WELTER_HOST_DEVICE void read_pair(const DecodeTable& table, Word& entry, Word& next_entry) {
        entry = table.look_up(first << 2);
        next_entry = table.look_up(funnel_shift(first << 2, 0, entry));
        first = funnel_shift(first, second, entry + next_entry);
        second = funnel_shift(second, third, entry + next_entry);
        third = funnel_shift(third, 0, entry + next_entry);
      }
    };

    PoolDistances distances_;
    PerStep<Words<kWords>> codes_;
  };

  class Writer {
   public:
    /// Codes one step. Changes the ranks of a quad that borrows a codeword to those it will decode to.
    WELTER_HOST_DEVICE Words<kWords> write(int step, RankedQuads& quads, const Codeword* codebook) {
      Words<kWords> code{};
      std::uint64_t rest = 0;
      int used_bits = 0;
      WELTER_UNROLL
      for (int quad = 0; quad < kStepQuads; ++quad) {
        const Codeword codeword = codebook[symbol_of(quads.ranks[quad])];
        const std::uint64_t bits = codeword.bits;
        quads.ranks[quad] = codeword.ranks;
        code[0] |= (quads.signs[quad] & kSignBits) >> quad;
        if (used_bits < 32) code[1] |= static_cast<Word>(bits << used_bits);
        rest |= used_bits < 32 ? bits >> (32 - used_bits) : bits << (used_bits - 32);
        used_bits += static_cast<int>(codeword.length);
      }
      rests_[step] = rest;
      pool_bits_[step] = std::max(0, used_bits - 32);
      return code;
    }

    [[nodiscard]] WELTER_HOST_DEVICE int pool_bits(int step) const { return pool_bits_[step]; }

    /// The tail must be zero where the lane's bits go.
    WELTER_HOST_DEVICE void write_pool(std::byte* tail, int origin) const {
      const auto half = [&](int step, int index) { return static_cast<Word>(rests_[step] >> 32 * index); };
      const Word words[] = {reversed(half(1, 1)), reversed(half(1, 0)), half(0, 0), half(0, 1)};
      WELTER_UNROLL
      for (int index = 0; index < 4; ++index) {
        const std::uint64_t placed = std::uint64_t{words[index]} << origin % 32;
        merge_bits(tail, origin / 32 + index - 2, static_cast<Word>(placed));
        merge_bits(tail, origin / 32 + index - 1, static_cast<Word>(placed >> 32));
      }
    }

   private:
    std::uint64_t rests_[kTileSteps] = {};
    int pool_bits_[kTileSteps] = {};
  };

  /// The arrangement of one strip's pool.
  struct Pool {
    PoolDistances distances{};
    int floor = 0;
    int bits = 0;

    WELTER_HOST_DEVICE explicit Pool(PerLane<Writer>& writers) {
      const auto backward_bits = [&](int lane) { return writers[lane].pool_bits(1); };
      PerLane<int> needs = of_previous_lane(backward_bits);
      for_lanes([&](int lane) { needs[lane] += writers[lane].pool_bits(0); });
      floor = std::max(0, max_over_lanes([&](int lane) { return needs[lane]; }) - PoolDistances::kRangeBits);
      WELTER_UNROLL
      for (int bit = 0; bit < PoolDistances::kMasks; ++bit) {
        distances.masks[bit] = lanes_where([&](int lane) {
          return (ceil_div(std::max(0, needs[lane] - floor), +PoolDistances::kUnitBits) >> bit & 1) != 0;
        });
      }
      bits = max_over_lanes([&](int lane) { return distances.bits_through(lane, floor) + backward_bits(lane); });
    }

    [[nodiscard]] WELTER_HOST_DEVICE int words() const { return ceil_div(bits, 32); }

    WELTER_HOST_DEVICE void write(PerLane<Writer>& writers, std::byte* tail, int strip, int end_word) const {
      for_lanes([&](int lane) {
        if (lane == 0) store(tail + kDirectoryBytes, strip, distances);
        writers[lane].write_pool(tail, 32 * end_word - distances.bits_through(lane, floor));
      });
    }
  };
};

}  // namespace welter::layout
