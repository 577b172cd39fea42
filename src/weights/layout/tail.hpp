// A tile's tail: the part whose size depends on the weights. It holds patches and verbatim strips for every code.
//
//   directory   one StripEntry for each strip
//   header      whatever the code needs, of fixed size
//   each strip  its pool, which belongs to the code, then its patches; or else its verbatim words
#pragma once

#include "weights/layout/geometry.hpp"

namespace welter::layout {

/// Tails start on, and are padded to, the boundary that bulk copies need. Offsets to them count this unit.
inline constexpr int kTailUnitBytes = 16;
/// A decoder may load, and ignore, this many bytes past the end of a tail.
inline constexpr int kTailSlackBytes = 16;

struct StripEntry {
  Word bits = 0;

  WELTER_HOST_DEVICE static StripEntry coded(int start_word, int first_rounds, int second_rounds, int pool_floor) {
    return {static_cast<Word>(start_word | first_rounds << 12 | second_rounds << 18 | pool_floor << 24)};
  }
  WELTER_HOST_DEVICE static StripEntry verbatim(int start_word) { return {static_cast<Word>(start_word) | 1U << 31}; }

  /// Where in the tail the strip's pool ends, and its patches or verbatim words start.
  [[nodiscard]] WELTER_HOST_DEVICE int start_word() const { return static_cast<int>(bits & 0xfff); }
  [[nodiscard]] WELTER_HOST_DEVICE int patch_rounds(int step) const {
    return static_cast<int>(bits >> (12 + 6 * step) & 63);
  }
  /// Where in the tail the patches start, counted in patches. The rounds' masks come before them.
  [[nodiscard]] WELTER_HOST_DEVICE int first_patch() const {
    return 2 * (start_word() + patch_rounds(0) + patch_rounds(1));
  }
  /// The least distance between two lanes' places in the pool, in bits.
  [[nodiscard]] WELTER_HOST_DEVICE int pool_floor() const { return static_cast<int>(bits >> 24 & 127); }
  [[nodiscard]] WELTER_HOST_DEVICE bool is_verbatim() const { return bits >> 31 != 0; }
  /// Whether the strip is verbatim or has patches, in one test.
  [[nodiscard]] WELTER_HOST_DEVICE bool needs_correction() const { return (bits & (0xfffU << 12 | 1U << 31)) != 0; }
};

inline constexpr int kDirectoryBytes = kStrips * sizeof(StripEntry);

/// A verbatim strip keeps its high bytes as they are: the first quads in the code plane, and the others in the tail,
/// at this word from the strip's start. The last quad comes first, so that a code with a wider plane can read the
/// same tail.
WELTER_HOST_DEVICE constexpr int verbatim_word(int step, int quad, int lane) {
  return ((kStepQuads - 1 - quad) * kTileSteps + step) * kLanes + lane;
}

/// The true high byte of one weight of a lane's step.
struct Patch {
  std::uint16_t bits = 0;

  WELTER_HOST_DEVICE static Patch of(int quad, int weight, Word high_byte) {
    return {static_cast<std::uint16_t>(quad | weight << 3 | static_cast<int>(high_byte) << 8)};
  }
  [[nodiscard]] WELTER_HOST_DEVICE int quad() const { return bits & 7; }
  [[nodiscard]] WELTER_HOST_DEVICE int weight() const { return bits >> 3 & 3; }
  [[nodiscard]] WELTER_HOST_DEVICE Word high_byte() const { return bits >> 8; }

  /// Returns the quad's high bytes with this patch applied.
  [[nodiscard]] WELTER_HOST_DEVICE Word applied_to(Word high) const {
    return pick_bytes(high, high_byte() * 0x01010101, 0x3210 | 4U << 4 * weight());
  }
};

/// Patches are applied in *rounds*, in each of which every lane applies at most one. So a warp needs as many rounds as
/// its worst lane has patches, and not the sum over its lanes. A strip stores a lane mask for each round, and then the
/// patches in the same order.
class PatchReader {
 public:
  WELTER_HOST_DEVICE explicit PatchReader(StripEntry entry)
      : next_mask_(entry.start_word()), next_patch_(entry.first_patch()) {}

  WELTER_HOST_DEVICE void apply(const std::byte* tail, int rounds, int lane, QuadWords& high) {
    WELTER_KEEP_LOOP
    for (; rounds > 0; --rounds) {
      const Word lanes = load<Word>(tail, next_mask_++);
      const auto patch = load<Patch>(tail, next_patch_ + lanes_before(lanes, lane));
      next_patch_ += count_ones(lanes);
      // Registers cannot be indexed at run time, so every quad is tested against a one-hot mask.
      const Word target = (lanes >> lane & 1) << patch.quad();
      WELTER_UNROLL
      for (int quad = 0; quad < kStepQuads; ++quad) {
        if ((target >> quad & 1) != 0) high[quad] = patch.applied_to(high[quad]);
      }
    }
  }

 private:
  int next_mask_;
  int next_patch_;
};

}  // namespace welter::layout
