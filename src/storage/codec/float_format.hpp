// The constants and arithmetic of the float codec that CPU and GPU decoders share. See docs/reference/format.md.
#pragma once

#include <cstdint>

#include "base/host_device.hpp"

namespace welter::codec {

// rANS, sized so that its tables fit in vector registers: a table in memory needs a gather for every symbol, which is
// several times slower. A level codes the commonest symbols, and leaves the others to a list that the next one codes.
inline constexpr int kLanes = 128;
inline constexpr int kAlphabet = 256;
inline constexpr std::uint32_t kSlots = 256;
inline constexpr int kLevelEntries = 32;  ///< Entry 0 defers to the next list; the others are symbols.
inline constexpr int kMaxLevels = 6;
inline constexpr int kStateBytes = 3;
inline constexpr std::uint32_t kLowestState = 1U << 16;

/// Takes an entry out of the state, whose low byte is one of that entry's slots. The state may then need a refill.
WELTER_HOST_DEVICE std::uint32_t pop_entry(std::uint32_t state, std::uint32_t frequency, std::uint32_t first_slot) {
  return frequency * (state / kSlots) + state % kSlots - first_slot;
}

// Values are coded in groups of eight rows, so that a column's eight fields of any width fill whole bytes.
inline constexpr int kGroupRows = 8;
inline constexpr int kGroupColumns = 64;
inline constexpr int kGroupValues = kGroupRows * kGroupColumns;
inline constexpr int kMaxTailPlanes = 3;

inline constexpr std::uint32_t kEscapeSymbol = 0;  ///< The value is kept whole in a list.
inline constexpr std::uint32_t kZeroSymbol = 1;    ///< The head is 0.
inline constexpr std::uint32_t kFirstHeadSymbol = 2;
inline constexpr std::uint32_t kMaxHeads = kAlphabet - kFirstHeadSymbol;

/// How a value is cut. From the top it is: sign, head, the tail's other bits, and bits that are zero. The head becomes
/// a symbol; the sign goes on top of the tail, which is stored a byte at a time, in planes.
struct Cut {
  std::uint32_t value_bytes = 0;
  std::uint32_t zero_bits = 0;
  std::uint32_t tail_bits = 0;  ///< Including the sign.
  std::uint32_t first_head = 0;

  [[nodiscard]] WELTER_HOST_DEVICE std::uint32_t sign_shift() const { return 8 * value_bytes - 1; }
  [[nodiscard]] WELTER_HOST_DEVICE std::uint32_t head_shift() const { return zero_bits + tail_bits - 1; }
  [[nodiscard]] WELTER_HOST_DEVICE int tail_planes() const { return static_cast<int>(ceil_div(tail_bits, 8U)); }
  [[nodiscard]] WELTER_HOST_DEVICE int plane_bits(int plane) const {
    const int left = static_cast<int>(tail_bits) - 8 * plane;
    return left < 8 ? left : 8;
  }
};

/// The value of any symbol but the escape, in the low `value_bytes` of the result.
WELTER_HOST_DEVICE std::uint32_t join_value(const Cut& cut, std::uint32_t symbol, std::uint32_t tail) {
  const std::uint32_t head = symbol == kZeroSymbol ? 0 : cut.first_head + symbol - kFirstHeadSymbol;
  const std::uint32_t sign = tail >> (cut.tail_bits - 1);
  const std::uint32_t low = tail & ((1U << (cut.tail_bits - 1)) - 1);
  return sign << cut.sign_shift() | head << cut.head_shift() | low << cut.zero_bits;
}

/// Field `index` of a plane that is packed at `bits` each.
WELTER_HOST_DEVICE std::uint32_t packed_field(const std::uint8_t* plane, std::uint32_t bits, std::uint32_t index) {
  const std::uint32_t bit_offset = index / kGroupColumns * bits;
  const std::uint32_t at = bit_offset / 8 * kGroupColumns + index % kGroupColumns;
  std::uint32_t window = plane[at];
  if (bit_offset % 8 + bits > 8) window |= std::uint32_t{plane[at + kGroupColumns]} << 8;
  return window >> bit_offset % 8 & ((1U << bits) - 1);
}

// NOLINTBEGIN(modernize-avoid-c-arrays): these are copied to the GPU.

struct Level {
  std::uint32_t list_size = 0;  ///< The symbols that it leaves to the next level.
  std::uint8_t symbols[kLevelEntries] = {};
  std::uint8_t frequencies[kLevelEntries] = {};  ///< They sum to kSlots; those of unused entries are 0.
};

/// Where a plane's parts are, in bytes from the start of its chunk.
struct PlaneMap {
  std::uint32_t level_count = 0;  ///< 0 for packed fields; otherwise the plane is an rANS stream.
  std::uint32_t offset = 0;       ///< Of the packed fields; or of a stream's states, then its refills and last list.
  std::uint32_t refills = 0;
  Level levels[kMaxLevels];
};

inline constexpr int kMaxClasses = 8;

/// The stretches of a stream for which level 0 has a table each. A table takes over in the row that holds its first
/// symbol.
struct Classes {
  std::uint32_t count = 0;
  std::uint32_t firsts[kMaxClasses + 1] = {};  ///< Where each class starts, and then where the stream ends.
  Level tables[kMaxClasses];
};

/// A float chunk's checked header: every part that it names lies inside the chunk.
struct FloatChunkMap {
  Cut cut;
  std::uint32_t coded_values = 0;  ///< A whole number of groups. What follows them is stored as it is.
  std::uint32_t escapes = 0;
  std::uint32_t escapes_offset = 0;
  std::uint32_t rest_offset = 0;
  std::uint32_t rest_bytes = 0;
  PlaneMap planes[1 + kMaxTailPlanes];  ///< The symbols, then the tail from its lowest byte.
};

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace welter::codec
