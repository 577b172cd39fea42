// The palette of exponents, with which both weights and the KV cache code a BF16 value's high byte.
#pragma once

#include "base/simt/bits.hpp"

namespace welter::simt {

/// Without its sign, a high byte holds the top seven exponent bits. It names one of 128 *classes* of two exponents.
inline constexpr int kClasses = 128;
/// A palette holds this many classes. A value's *rank* is the index of its class in the palette.
inline constexpr int kRanks = 8;
/// The signs of four high bytes in one word.
inline constexpr Word kSignBits = 0x80808080;

/// One byte for each class of a palette, with rank 0 in the lowest byte.
using RowPalette = Words<2>;

}  // namespace welter::simt
