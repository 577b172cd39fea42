// How one head's keys and values lie in a page of the KV cache. docs/internals/layouts.md has the picture.
#pragma once

#include "base/simt/palette.hpp"
#include "welter/kv_cache.hpp"

namespace welter::kv {

using namespace simt;

inline constexpr int kPageTokens = kKvPageTokens;

// std::min and std::max take references, which a kernel cannot form to a constant.
WELTER_HOST_DEVICE constexpr int lesser(int first, int second) { return first < second ? first : second; }
WELTER_HOST_DEVICE constexpr int greater(int first, int second) { return first > second ? first : second; }

/// An *octet* is eight neighbouring channels of one token, and a *slab* is 64 channels of all of a page's tokens.
inline constexpr int kSlabChannels = 64;
inline constexpr int kSlabOctets = kPageTokens * kSlabChannels / 8;

/// A nibble of a sheet's plane of corrections that is not zero: its octet's index, its place there, and its value.
using SheetPatch = std::uint16_t;

WELTER_HOST_DEVICE SheetPatch make_patch(int index, int nibble, Word value) { return index << 7 | nibble << 4 | value; }

/// A warp packs a token of a sheet at once, an octet to a lane.
inline constexpr int kMostSheetChannels = 8 * kLanes;

/// The sizes of a sheet. Its last slab may be narrower than the others.
struct SheetShape {
  int channels;
  int trailer_bytes;

  /// A quarter of a bit for each value makes a head of 128 or 256 channels a whole number of 128-byte lines. TMA reads
  /// those a tenth faster. Narrow sheets get a little more, to have room for ten patches.
  WELTER_HOST_DEVICE static constexpr SheetShape of(int channels) { return {channels, greater(channels / 2, 40)}; }

  [[nodiscard]] WELTER_HOST_DEVICE constexpr int token_octets() const { return channels / 8; }
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int octets() const { return kPageTokens * token_octets(); }
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int slabs() const { return ceil_div(channels, kSlabChannels); }
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int correction_bytes() const { return 4 * octets(); }
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int plane_bytes() const { return 12 * octets(); }
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int bytes() const { return plane_bytes() + trailer_bytes; }

  /// As many as the trailer has room for, up to one for each lane.
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int patches() const {
    return lesser((trailer_bytes - kPageTokens - 4) / 2, kLanes);
  }

  /// The octets that one token has in a slab.
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int slab_width(int slab) const {
    return lesser(token_octets() - 8 * slab, 8);
  }

  /// An octet's index in each plane. In a whole slab, a swizzle lets a warp read along tokens, or along channels, from
  /// distinct banks.
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int octet_index(int token, int slab, int octet) const {
    const int width = slab_width(slab);
    return slab * kSlabOctets + (width == 8 ? (token * 8 + octet) ^ (token & 6) << 1 : token * width + octet);
  }

  [[nodiscard]] WELTER_HOST_DEVICE constexpr int token_of(int index) const {
    const int width = slab_width(lesser(index / kSlabOctets, slabs() - 1));
    return width == 8 ? (index ^ (index >> 2 & 12)) / 8 % kPageTokens : index % kSlabOctets / width;
  }
};

/// A sheet's parts. `Byte` is const for readers.
template <class Byte>
struct Sheet {
  SheetShape shape;
  Byte* low;    ///< The low bytes: eight for each octet.
  Byte* codes;  ///< The signs and ranks: a word for each octet.
  Byte* bases;  ///< A byte for each token: the lowest of the eight classes in its palette. The trailer starts here.
  /// Where the corrections are. It is 0 when they all fit in `patches`, and n > 0 when entry n - 1 of the pool holds
  /// them. It is -n when the pool had no room, so that the tokens from n - 1 on are lost.
  Byte* link;
  Byte* patches;  ///< In the order of their tokens, and then zeros.
};

/// The sizes of one head. A head that is too wide for one sheet is cut into equal *slices* of channels. In a slice, the
/// sheet of `kind` 0 holds keys, and that of `kind` 1 holds values.
///
/// A latent head is one slice of three sheets. The first two hold the channels that are both keys and values. The third
/// holds the rotary channels, which a model does not normalise with the others, so they need a palette of their own.
struct HeadShape {
  int key_channels;
  int value_channels;

  static constexpr int kRotarySheet = 2;

  [[nodiscard]] WELTER_HOST_DEVICE constexpr bool is_latent() const { return key_channels == kKvLatentSize; }
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int slices() const {
    return is_latent() ? 1 : ceil_div(key_channels, kMostSheetChannels);
  }
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int slice_sheets() const { return is_latent() ? 3 : 2; }
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int sheets() const { return slices() * slice_sheets(); }

  [[nodiscard]] WELTER_HOST_DEVICE constexpr bool holds_keys(int kind) const { return kind == 0 || is_latent(); }

  [[nodiscard]] WELTER_HOST_DEVICE constexpr SheetShape sheet_shape(int kind) const {
    // A latent head's trailers are two 128-byte lines together.
    if (is_latent()) return kind == kRotarySheet ? SheetShape{kSlabChannels, 64} : SheetShape{kMostSheetChannels, 96};
    const int channels = kind == 0 ? key_channels : value_channels;
    return SheetShape::of(slices() == 1 ? channels : channels / slices());
  }

  /// Where a sheet's channels start among a token's keys, or its values. Slices are numbered across all heads.
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int first_channel(int slice, int kind) const {
    return is_latent() ? slice * key_channels + kind * kMostSheetChannels : slice * sheet_shape(kind).channels;
  }

  [[nodiscard]] WELTER_HOST_DEVICE constexpr int slice_bytes() const {
    return last_kind() * sheet_shape(0).bytes() + sheet_shape(last_kind()).bytes();
  }

  /// A slice has its sheets' planes first, and then their trailers.
  template <class Byte>
  [[nodiscard]] WELTER_HOST_DEVICE Sheet<Byte> sheet(Byte* slice, int kind) const {
    const SheetShape first = sheet_shape(0);
    const SheetShape shape = sheet_shape(kind);
    Byte* planes = slice + kind * first.plane_bytes();
    const int all_plane_bytes = last_kind() * first.plane_bytes() + sheet_shape(last_kind()).plane_bytes();
    Byte* trailer = slice + all_plane_bytes + kind * first.trailer_bytes;
    return {shape, planes, planes + 8 * shape.octets(), trailer, trailer + kPageTokens, trailer + kPageTokens + 4};
  }

 private:
  /// Only a slice's last sheet may have another shape than its first.
  [[nodiscard]] WELTER_HOST_DEVICE constexpr int last_kind() const { return slice_sheets() - 1; }
};

/// Eight BF16 values.
using Octet = Words<4>;

/// The high bytes of four values make a word, from which their token's base is subtracted in each byte. For a value
/// within the palette, that leaves its sign, four zeros, and its rank in three bits. Signs and ranks go to `code`, and
/// the four bits between them to `corrections`. The second four values are rotated by four bits, to fill the gaps.
struct PackedOctet {
  Words<2> low;
  Word code;
  Word corrections;
};

inline constexpr Word kSignsAndRanks = 0x87878787;

/// Takes the bits of signs and ranks from `first`, and all others from `second`.
WELTER_HOST_DEVICE Word blend(Word first, Word second) {
#ifdef __CUDA_ARCH__
  // The compiler would share the masking between two blends, which takes more instructions.
  Word blended;
  asm("lop3.b32 %0, %1, %2, %3, 0xd8;" : "=r"(blended) : "r"(second), "r"(first), "n"(kSignsAndRanks));
  return blended;
#else
  return (first & kSignsAndRanks) | (second & ~kSignsAndRanks);
#endif
}

WELTER_HOST_DEVICE Word rotate_right(Word word, Word bits) { return funnel_shift(word, word, bits); }

/// A token's base in each byte of a word.
WELTER_HOST_DEVICE Word spread(Word base) { return base * 0x01010101; }

/// The eight corrections of an octet start at this bit of their word, and the last one wraps around.
inline constexpr int kFirstCorrectionBit = 3;

WELTER_HOST_DEVICE Octet unpack_octet(const PackedOctet& packed, Word bases) {
  const Word first = blend(packed.code, packed.corrections) + bases;
  const Word second = rotate_right(blend(packed.corrections, packed.code), 28) + bases;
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
    top = greater(found, top);
  }
  return top - (kRanks - 1);
}

WELTER_HOST_DEVICE PackedOctet pack_octet(const Octet& octet, Word bases) {
  const Word first = pick_bytes(octet[0], octet[1], 0x7531) - bases;
  const Word second = rotate_right(pick_bytes(octet[2], octet[3], 0x7531) - bases, 4);
  return {{{pick_bytes(octet[0], octet[1], 0x6420), pick_bytes(octet[2], octet[3], 0x6420)}},
          blend(first, second),
          blend(second, first)};
}

template <class Byte>
WELTER_HOST_DEVICE PackedOctet load_octet(const Sheet<Byte>& sheet, const std::byte* corrections, int index) {
  return {load<Words<2>>(sheet.low, index), load<Word>(sheet.codes, index), load<Word>(corrections, index)};
}

}  // namespace welter::kv
