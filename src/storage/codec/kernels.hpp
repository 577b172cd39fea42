// The codec's inner loops, once for each instruction set. All sets give the same bytes.
//
// Each set is compiled with its own flags, by which xxHash picks its loop. They take raw pointers because an inline
// function of the standard library, compiled there, could be the copy that the linker keeps for every caller.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/simd/isa.hpp"
#include "storage/codec/delta_format.hpp"

namespace welter::codec {

/// A vector loop may touch this many bytes beyond those that it uses.
inline constexpr std::size_t kMarginBytes = 64;

// NOLINTBEGIN(modernize-avoid-c-arrays)
/// A level's tables, expanded for fast look-ups.
struct alignas(64) LevelTables {
  std::uint8_t entry_of_slot[kSlots];
  std::uint8_t entry_of_symbol[kAlphabet];
  std::uint8_t symbols[kLevelEntries];
  std::uint8_t frequencies[kLevelEntries];
  std::uint8_t first_slots[kLevelEntries];
  std::uint8_t reciprocals[2][kLevelEntries];  ///< The low and high bytes of 65535 / frequency.
  // `entry_of_slot` again, small enough for AVX2 and NEON: the entry at every eighth slot, and a bit for each entry
  // that begins in the seven slots after it.
  std::uint8_t entry_of_eighth[kSlots / 8];
  std::uint8_t beginnings[kSlots / 8];
};

/// Every lane's state, as one array for each of its bytes, the lowest first.
struct alignas(64) States {
  std::uint8_t bytes[kStateBytes][kLanes];
};
// NOLINTEND(modernize-avoid-c-arrays)

/// Where a level's refills and list continue. Encoding moves them down, and decoding up, by at most a byte a symbol.
template <class Byte>
struct Cursors {
  Byte* refills;
  Byte* list;
};

struct ScoreRange {
  std::uint8_t lowest, highest;
};

/// `count` is a multiple of kLanes. `places` is a string of bits, with a margin after it.
struct DeltaKernels {
  /// Gives each value's symbol and place, and returns the bits in the places.
  std::uint64_t (*split)(const Grid& grid, const std::byte* bases, const std::byte* values, std::size_t count,
                         std::byte* symbols, std::byte* places);
  /// The reverse of `split`. Returns the bit offset of the next place. `values` may be `bases`.
  std::uint64_t (*join)(const Grid& grid, const std::byte* bases, const std::byte* symbols, std::size_t count,
                        const std::byte* places, std::uint64_t bit_offset, std::byte* values);
  void (*score)(const Grid& grid, const std::byte* bases, std::size_t count, std::byte* scores);
  /// Lists the symbols that have scores in the range before `end`, and returns where they start.
  std::byte* (*take_class)(ScoreRange range, const std::byte* scores, const std::byte* symbols, std::size_t count,
                           std::byte* end);
  /// The reverse of `take_class`. Returns the next unread symbol of the list.
  const std::byte* (*place_class)(ScoreRange range, const std::byte* scores, const std::byte* next, std::size_t count,
                                  std::byte* symbols);
};

struct Kernels {
  const char* name;
  simd::Isa isa;

  /// XXH3, 64 bits, seed 0.
  std::uint64_t (*checksum)(const std::byte* bytes, std::size_t count);

  // `count` is a multiple of kLanes.
  void (*rans_encode)(const LevelTables& tables, States& states, const std::byte* symbols, std::size_t count,
                      Cursors<std::byte>& cursors);
  void (*rans_decode)(const LevelTables& tables, States& states, Cursors<const std::byte>& cursors, std::size_t count,
                      std::byte* symbols);

  // `count` is a whole number of groups. `planes` are the symbols, then the tail's planes, at a byte for each value.
  void (*split)(const Cut& cut, const std::byte* values, std::size_t count, std::byte* const* planes);
  /// The reverse of `split`. An escaped value is left with arbitrary bits, for the caller to fill in.
  void (*join)(const Cut& cut, const std::byte* const* planes, std::size_t count, std::byte* values);
  void (*pack_fields)(int bits, const std::byte* fields, std::size_t count, std::byte* packed);
  void (*unpack_fields)(int bits, const std::byte* packed, std::size_t count, std::byte* fields);

  DeltaKernels delta;
};

extern const Kernels kPortableKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
#elif defined(__aarch64__)
extern const Kernels kNeonKernels;
#endif

}  // namespace welter::codec
