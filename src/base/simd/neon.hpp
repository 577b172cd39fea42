// NEON, which every 64-bit Arm processor has.
#pragma once

#include <arm_neon.h>

#include "base/simd/compressions.hpp"
#include "base/simd/portable.hpp"

namespace welter::simd {
namespace {

/// The portable set's zips and loads are single instructions here already.
struct Neon : Portable {
  static constexpr Isa kIsa = Isa::neon;
  static constexpr const char* kName = "neon";

  static Words look_up(Words table, Words index) {
    return reinterpret_cast<Words>(vqtbl1q_u8(bytes(table), bytes(index)));
  }
  static Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }

  static Bytes equal(Bytes left, Bytes right) { return vceqq_u8(left, right); }
  static Bytes at_least(Bytes left, Bytes right) { return vcgeq_u8(left, right); }
  static Bytes select(Bytes mask, Bytes set, Bytes clear) { return vbslq_u8(mask, set, clear); }
  static Pairs high_product(Pairs left, Pairs right) {
    return vuzp2q_u16(vreinterpretq_u16_u32(vmull_u16(vget_low_u16(left), vget_low_u16(right))),
                      vreinterpretq_u16_u32(vmull_high_u16(left, right)));
  }

  /// An index outside the table gives 0.
  static Bytes look_up_32(const std::uint8_t* table, Bytes index) { return vqtbl2q_u8(vld1q_u8_x2(table), index); }

  static Bytes expand(Bytes mask, Bytes others, const std::byte*& next) {
    // The running count of masked lanes is taken within four lanes by a product, then within eight, then within all.
    constexpr Bytes kFromLowerFour = {16, 16, 16, 16, 3, 3, 3, 3, 16, 16, 16, 16, 11, 11, 11, 11};
    constexpr Bytes kFromLowerEight = {16, 16, 16, 16, 16, 16, 16, 16, 7, 7, 7, 7, 7, 7, 7, 7};
    Bytes count = bytes(vmulq_n_u32(reinterpret_cast<Words>(mask >> 7), 0x01010101));
    count += vqtbl1q_u8(count, kFromLowerFour);
    count += vqtbl1q_u8(count, kFromLowerEight);
    const auto source = load_vector<Bytes>(next);
    next += count[15];
    // A lane whose index is outside the source keeps its value from `others`.
    return vqtbx1q_u8(others, source, (count + mask) | ~mask);
  }

  static void compress_eight(uint8x8_t eight, std::uint8_t chosen, std::uint8_t count, std::byte*& end) {
    store_vector(end - 8, vtbl1_u8(eight, vcreate_u8(kCompressions.of_mask[chosen])));
    end -= count;
  }
  static void compress(Bytes mask, Bytes lanes, std::byte*& end) {
    // Adding neighbours three times leaves the bits of each half's mask in a byte.
    Bytes chosen = mask & Bytes{1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    for (int round = 0; round < 3; ++round) chosen = vpaddq_u8(chosen, chosen);
    const Bytes counts = vcntq_u8(chosen);
    compress_eight(vget_high_u8(lanes), chosen[1], counts[1], end);
    compress_eight(vget_low_u8(lanes), chosen[0], counts[0], end);
  }
};

}  // namespace
}  // namespace welter::simd
