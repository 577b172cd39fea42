// The `palette` layout: four bits for each high byte, a sign and a rank.
#pragma once

#include "weights/layout/code.hpp"

namespace welter::layout {

/// A word holds two quads. Each half holds one quad's ranks, in the form that `pick_bytes` takes. The spare bit of each
/// nibble is a sign: the first quad's signs are at the top of each byte, and the second's are four bits lower.
struct PaletteCode {
  static constexpr Layout kLayout = Layout::palette;
  static constexpr std::string_view kName = "palette";
  static constexpr bool kRanked = true;
  static constexpr bool kHasTails = true;
  static constexpr bool kHasTable = false;
  static constexpr int kTailHeaderBytes = 0;
  static constexpr int kWords = kStepQuads / 2;
  using CodePlane = Plane<kWords>;

  class Reader {
   public:
    WELTER_HOST_DEVICE Reader(const TileBytes& tile, int thread)
        : codes_(CodePlane::read_tile(tile.codes, tile.steps, thread)) {}

    [[nodiscard]] WELTER_HOST_DEVICE PerStep<RankedQuads> read(const std::byte* /*tail*/, StripEntry /*entry*/,
                                                               int /*lane*/, const DecodeTable& /*table*/) const {
      return {unpacked(codes_[0]), unpacked(codes_[1])};
    }

   private:
    WELTER_HOST_DEVICE static RankedQuads unpacked(const Words<kWords>& code) {
      RankedQuads quads;
      WELTER_UNROLL
      for (int quad = 0; quad < kStepQuads; quad += 2) {
        const Word word = code[quad / 2];
        quads.ranks[quad] = word & 0x77777777;
        quads.ranks[quad + 1] = quads.ranks[quad] >> 16;
        quads.signs[quad] = word;
        quads.signs[quad + 1] = word << 4;
      }
      return quads;
    }

    PerStep<Words<kWords>> codes_;
  };

  struct Writer {
    WELTER_HOST_DEVICE static Words<kWords> write(int /*step*/, const RankedQuads& quads,
                                                  const Codeword* /*codebook*/) {
      Words<kWords> code;
      WELTER_UNROLL
      for (int quad = 0; quad < kStepQuads; quad += 2) {
        code[quad / 2] = (quads.ranks[quad] & 0xffff) | quads.ranks[quad + 1] << 16 | (quads.signs[quad] & kSignBits) |
                         (quads.signs[quad + 1] & kSignBits) >> 4;
      }
      return code;
    }
  };

  /// A code of fixed length always fits in the code plane, so its pool is empty.
  struct Pool {
    int floor = 0;

    WELTER_HOST_DEVICE explicit Pool(PerLane<Writer>& /*writers*/) {}
    WELTER_HOST_DEVICE static int words() { return 0; }
    WELTER_HOST_DEVICE static void write(PerLane<Writer>& /*writers*/, std::byte* /*tail*/, int /*strip*/,
                                         int /*end_word*/) {}
  };
};

}  // namespace welter::layout
