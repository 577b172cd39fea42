// How one head's keys and values lie in a page of the KV cache. docs/layouts.md has the picture.
#pragma once

#include <algorithm>
#include <array>

#include "base/simt/palette.hpp"
#include "welter/kv_cache.hpp"

namespace welter::kv {

using namespace simt;

inline constexpr int kPageTokens = kKvPageTokens;

/// An *octet* is eight neighbouring channels of one token, and a *slab* is 64 channels of all of a page's tokens.
inline constexpr int kSlabChannels = 64;
inline constexpr int kSlabOctets = kPageTokens * kSlabChannels / 8;

/// An octet's index in each plane. The swizzle lets a warp read along tokens, or along channels, from distinct banks.
WELTER_HOST_DEVICE constexpr int octet_index(int token, int octet) {
  return octet / 8 * kSlabOctets + ((token * 8 + octet % 8) ^ (token & 6) << 1);
}

WELTER_HOST_DEVICE constexpr int token_of_octet(int index) { return (index ^ (index >> 2 & 12)) / 8 % kPageTokens; }

/// A nibble of a sheet's plane of corrections that is not zero: its octet's index, its place there, and its value.
using SheetPatch = std::uint16_t;

WELTER_HOST_DEVICE SheetPatch make_patch(int index, int nibble, Word value) { return index << 7 | nibble << 4 | value; }

/// A sheet's parts. `Byte` is const for readers.
template <class Byte>
struct Sheet {
  Byte* low;      ///< Eight bytes an octet.
  Byte* codes;    ///< A word an octet, as in `palette`.
  Byte* bases;    ///< A byte a token: the lowest of the eight classes in its palette.
  Byte* link;     ///< 0 if the patches are all; n > 0 for entry n - 1 of the pool; -n if tokens from n - 1 on are lost.
  Byte* patches;  ///< In the order of their tokens, and then zeros.
};

/// Sizes for one head: its sheet of keys and its sheet of values.
struct PageShape {
  int head_size;

  [[nodiscard]] WELTER_HOST_DEVICE constexpr int token_octets() const { return head_size / 8; }
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int octets() const { return kPageTokens * token_octets(); }
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int patches() const { return head_size > 128 ? 30 : 10; }
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int correction_bytes() const { return 4 * octets(); }
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int trailer_bytes() const { return kPageTokens + 4 + 2 * patches(); }
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int head_bytes() const { return 2 * (12 * octets() + trailer_bytes()); }

  /// `kind` is 0 for keys and 1 for values.
  template <class Byte>
  [[nodiscard]] WELTER_HOST_DEVICE Sheet<Byte> sheet(Byte* head, int kind) const {
    Byte* planes = head + kind * 12 * octets();
    Byte* trailer = head + 24 * octets() + kind * trailer_bytes();
    return {planes, planes + 8 * octets(), trailer, trailer + kPageTokens, trailer + kPageTokens + 4};
  }
};

/// Eight BF16 values.
using Octet = Words<4>;

/// A value's rank is its class less the base, modulo 8. So a class outside the palette decodes with its low three bits
/// right, and a correction of four bits, which is zero for all other values, mends the rest.
struct PackedOctet {
  Words<2> low;
  Word code;
  Word corrections;  ///< The first quad's in the low nibble of each byte, and the second's in the high.
};

WELTER_HOST_DEVICE RowPalette palette_from(Word base) {
  return {{base * 0x01010101 + 0x03020100, base * 0x01010101 + 0x07060504}};
}

WELTER_HOST_DEVICE Octet unpack_octet(const PackedOctet& packed, const RowPalette& palette) {
  constexpr Word kCorrected = 0x78787878;
  const Word ranks = packed.code & 0x77777777;
  const Word first =
      (pick_bytes(palette[0], palette[1], ranks) | (packed.code & kSignBits)) ^ (packed.corrections << 3 & kCorrected);
  const Word second = (pick_bytes(palette[0], palette[1], ranks >> 16) | (packed.code << 4 & kSignBits)) ^
                      (packed.corrections >> 1 & kCorrected);
  return {{pick_bytes(packed.low[0], first, 0x5140), pick_bytes(packed.low[0], first, 0x7362),
           pick_bytes(packed.low[1], second, 0x5140), pick_bytes(packed.low[1], second, 0x7362)}};
}

WELTER_HOST_DEVICE Word high_byte(const Octet& octet, int value) {
  return octet[value / 2] >> (value % 2 * 16 + 8) & 0xff;
}

/// The base of the palette that ends at the octet's largest class.
WELTER_HOST_DEVICE int base_for(const Octet& octet) {
  int top = kRanks - 1;
  WELTER_UNROLL
  for (int value = 0; value < 8; ++value) {
    const int found = static_cast<int>(high_byte(octet, value) % kClasses);
    top = found > top ? found : top;
  }
  return top - (kRanks - 1);
}

WELTER_HOST_DEVICE PackedOctet pack_octet(const Octet& octet, Word base) {
  const Word bases = base * 0x01010101;
  Words<2> pairs{};  // Of ranks, in the even bytes.
  Word signs = 0;
  Word corrections = 0;
  WELTER_UNROLL
  for (int quad = 0; quad < 2; ++quad) {
    const Word high = pick_bytes(octet[2 * quad], octet[2 * quad + 1], 0x7531);
    const Word ranks = ((high | kSignBits) - bases) & 0x07070707;  // With its top bit set, no byte borrows.
    pairs[quad] = ranks | ranks >> 4;
    signs |= (high & kSignBits) >> 4 * quad;
    corrections |= ((high ^ (bases + ranks)) >> 3 & 0x0f0f0f0f) << 4 * quad;
  }
  return {{{pick_bytes(octet[0], octet[1], 0x6420), pick_bytes(octet[2], octet[3], 0x6420)}},
          pick_bytes(pairs[0], pairs[1], 0x6420) | signs,
          corrections};
}

template <class Byte>
WELTER_HOST_DEVICE PackedOctet load_octet(const Sheet<Byte>& sheet, const std::byte* corrections, int index) {
  return {load<Words<2>>(sheet.low, index), load<Word>(sheet.codes, index), load<Word>(corrections, index)};
}

}  // namespace welter::kv
