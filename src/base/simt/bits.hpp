// The GPU's bit instructions, with equivalents for the CPU.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "base/host_device.hpp"

namespace welter::simt {

/// The threads of a warp.
inline constexpr int kLanes = 32;

using Word = std::uint32_t;

/// Words that a lane loads together and keeps in registers.
template <int Count>
struct alignas(Count >= 4 ? 16 : 4 * Count) Words {
  Word at[Count];

  WELTER_HOST_DEVICE Word& operator[](int index) { return at[index]; }
  WELTER_HOST_DEVICE const Word& operator[](int index) const { return at[index]; }
};

/// Element `index` of an aligned array of T.
template <class T>
WELTER_HOST_DEVICE T load(const std::byte* array, int index = 0) {
#ifdef __CUDA_ARCH__
  return reinterpret_cast<const T*>(array)[index];
#else
  T value;
  std::memcpy(&value, array + static_cast<std::ptrdiff_t>(sizeof(T)) * index, sizeof(T));
  return value;
#endif
}

template <class T>
WELTER_HOST_DEVICE void store(std::byte* array, int index, const T& value) {
#ifdef __CUDA_ARCH__
  reinterpret_cast<T*>(array)[index] = value;
#else
  std::memcpy(array + static_cast<std::ptrdiff_t>(sizeof(T)) * index, &value, sizeof(T));
#endif
}

/// Four of the eight bytes of `first` and `second`, chosen by the low four nibbles of `selectors`, each below 8.
WELTER_HOST_DEVICE Word pick_bytes(Word first, Word second, Word selectors) {
#ifdef __CUDA_ARCH__
  // __byte_perm would spend an instruction on masking, and CUDA 12.8's libcu++ lacks this one.
  Word picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(first), "r"(second), "r"(selectors));
  return picked;
#else
  const std::uint64_t bytes = std::uint64_t{second} << 32 | first;
  const auto pick = [&](int byte) { return static_cast<Word>(bytes >> 8 * (selectors >> 4 * byte & 7) & 0xff); };
  return pick(0) | pick(1) << 8 | pick(2) << 16 | pick(3) << 24;
#endif
}

/// The 32 bits of `high:low` that start at bit `shift` modulo 32.
WELTER_HOST_DEVICE Word funnel_shift(Word low, Word high, Word shift) {
#ifdef __CUDA_ARCH__
  return __funnelshift_r(low, high, shift);
#else
  return static_cast<Word>((std::uint64_t{high} << 32 | low) >> (shift & 31));
#endif
}

WELTER_HOST_DEVICE int count_ones(Word word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return std::popcount(word);
#endif
}

/// How many of the lanes in a mask come before this one.
WELTER_HOST_DEVICE int lanes_before(Word mask, int lane) { return count_ones(mask & ((1U << lane) - 1)); }

/// Takes a word, or a CPU's vector of words.
template <class Bits>
WELTER_HOST_DEVICE void reverse_bits(Bits& bits) {
#ifdef __CUDA_ARCH__
  bits = __brev(bits);
#else
  bits = bits >> 16 | bits << 16;
  bits = (bits >> 8 & 0x00ff00ff) | (bits & 0x00ff00ff) << 8;
  bits = (bits >> 4 & 0x0f0f0f0f) | (bits & 0x0f0f0f0f) << 4;
  bits = (bits >> 2 & 0x33333333) | (bits & 0x33333333) << 2;
  bits = (bits >> 1 & 0x55555555) | (bits & 0x55555555) << 1;
#endif
}

WELTER_HOST_DEVICE Word reversed(Word word) {
  reverse_bits(word);
  return word;
}

/// The index of the lowest set bit of a word that has one.
WELTER_HOST_DEVICE int lowest_one(Word word) { return count_ones(~word & (word - 1)); }

}  // namespace welter::simt
