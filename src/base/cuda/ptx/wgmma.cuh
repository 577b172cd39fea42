// Hopper's warpgroup MMA: 64 rows of weights in registers, times 16 columns of activations in shared memory.
#pragma once

#include "base/cuda/ptx/barrier.cuh"

namespace welter::cuda::ptx {

/// Describes activations as TMA stores them: one swizzled row of 128 bytes for each token, starting on a 1024-byte
/// boundary. Returns the descriptor's low word, which counts in units of 16 bytes. `wgmma` adds the high word.
__device__ __forceinline__ std::uint32_t activation_descriptor(SharedAddress rows) {
  constexpr std::uint32_t kUnusedLeadingOffset = 1 << 16;
  return (rows & 0x3ffff) / 16 | kUnusedLeadingOffset;
}

/// Adding this to a descriptor advances it by 16 columns.
inline constexpr std::uint32_t kDescriptorSlice = 2;

/// Orders writes to operand registers before the wgmma instructions that read them.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `Pending` committed groups are still running.
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Stops the compiler from moving a register's computation across this point, and so across a fence or a wait.
__device__ __forceinline__ void pin(std::uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

/// Returns the same value in a way that makes the compiler keep it in a register.
__device__ __forceinline__ int pinned(int value) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, 0, 31, 0xffffffff;" : "+r"(value));
  return value;
}

/// Hands registers from a warpgroup that needs few to those that need many.
template <int Registers>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// The instruction names each register of its accumulator, so each width has its own list of operands: the weights are
// 0 to 3, the activations 4, `adds` 5, and every eight tokens add four more. Input operands would be numbered last, so
// all operands are declared as read and written.
// clang-format off
#define WELTER_LATER_FRAGMENTS_8(F)
#define WELTER_LATER_FRAGMENTS_16(F) WELTER_LATER_FRAGMENTS_8(F) F(10, 11, 12, 13)
#define WELTER_LATER_FRAGMENTS_24(F) WELTER_LATER_FRAGMENTS_16(F) F(14, 15, 16, 17)
#define WELTER_LATER_FRAGMENTS_32(F) WELTER_LATER_FRAGMENTS_24(F) F(18, 19, 20, 21)
#define WELTER_LATER_FRAGMENTS_40(F) WELTER_LATER_FRAGMENTS_32(F) F(22, 23, 24, 25)
#define WELTER_LATER_FRAGMENTS_48(F) WELTER_LATER_FRAGMENTS_40(F) F(26, 27, 28, 29)
#define WELTER_LATER_FRAGMENTS_56(F) WELTER_LATER_FRAGMENTS_48(F) F(30, 31, 32, 33)
#define WELTER_LATER_FRAGMENTS_64(F) WELTER_LATER_FRAGMENTS_56(F) F(34, 35, 36, 37)
#define WELTER_LATER_FRAGMENTS_72(F) WELTER_LATER_FRAGMENTS_64(F) F(38, 39, 40, 41)
#define WELTER_LATER_FRAGMENTS_80(F) WELTER_LATER_FRAGMENTS_72(F) F(42, 43, 44, 45)
#define WELTER_LATER_FRAGMENTS_88(F) WELTER_LATER_FRAGMENTS_80(F) F(46, 47, 48, 49)
#define WELTER_LATER_FRAGMENTS_96(F) WELTER_LATER_FRAGMENTS_88(F) F(50, 51, 52, 53)
#define WELTER_LATER_FRAGMENTS_104(F) WELTER_LATER_FRAGMENTS_96(F) F(54, 55, 56, 57)
#define WELTER_LATER_FRAGMENTS_112(F) WELTER_LATER_FRAGMENTS_104(F) F(58, 59, 60, 61)
#define WELTER_LATER_FRAGMENTS_120(F) WELTER_LATER_FRAGMENTS_112(F) F(62, 63, 64, 65)
#define WELTER_LATER_FRAGMENTS_128(F) WELTER_LATER_FRAGMENTS_120(F) F(66, 67, 68, 69)
#define WELTER_LATER_FRAGMENTS_136(F) WELTER_LATER_FRAGMENTS_128(F) F(70, 71, 72, 73)
#define WELTER_LATER_FRAGMENTS_144(F) WELTER_LATER_FRAGMENTS_136(F) F(74, 75, 76, 77)
#define WELTER_LATER_FRAGMENTS_152(F) WELTER_LATER_FRAGMENTS_144(F) F(78, 79, 80, 81)
#define WELTER_LATER_FRAGMENTS_160(F) WELTER_LATER_FRAGMENTS_152(F) F(82, 83, 84, 85)
#define WELTER_LATER_FRAGMENTS_168(F) WELTER_LATER_FRAGMENTS_160(F) F(86, 87, 88, 89)
#define WELTER_LATER_FRAGMENTS_176(F) WELTER_LATER_FRAGMENTS_168(F) F(90, 91, 92, 93)
#define WELTER_LATER_FRAGMENTS_184(F) WELTER_LATER_FRAGMENTS_176(F) F(94, 95, 96, 97)
#define WELTER_LATER_FRAGMENTS_192(F) WELTER_LATER_FRAGMENTS_184(F) F(98, 99, 100, 101)
#define WELTER_LATER_FRAGMENTS_200(F) WELTER_LATER_FRAGMENTS_192(F) F(102, 103, 104, 105)
#define WELTER_LATER_FRAGMENTS_208(F) WELTER_LATER_FRAGMENTS_200(F) F(106, 107, 108, 109)
#define WELTER_LATER_FRAGMENTS_216(F) WELTER_LATER_FRAGMENTS_208(F) F(110, 111, 112, 113)
#define WELTER_LATER_FRAGMENTS_224(F) WELTER_LATER_FRAGMENTS_216(F) F(114, 115, 116, 117)
#define WELTER_LATER_FRAGMENTS_232(F) WELTER_LATER_FRAGMENTS_224(F) F(118, 119, 120, 121)
#define WELTER_LATER_FRAGMENTS_240(F) WELTER_LATER_FRAGMENTS_232(F) F(122, 123, 124, 125)
#define WELTER_LATER_FRAGMENTS_248(F) WELTER_LATER_FRAGMENTS_240(F) F(126, 127, 128, 129)
#define WELTER_LATER_FRAGMENTS_256(F) WELTER_LATER_FRAGMENTS_248(F) F(130, 131, 132, 133)
#define WELTER_NAMES(a, b, c, d) ",%" #a ",%" #b ",%" #c ",%" #d
#define WELTER_OPERANDS(a, b, c, d) \
  , "+f"(accumulator[a - 6]), "+f"(accumulator[b - 6]), "+f"(accumulator[c - 6]), "+f"(accumulator[d - 6])
#define WELTER_WGMMA(tokens)                                                                             \
  if constexpr (Tokens == tokens) {                                                                      \
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %5, 0;"                                           \
                 "wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32.bf16.bf16 {%6,%7,%8,%9"            \
                 WELTER_LATER_FRAGMENTS_##tokens(WELTER_NAMES) "}, {%0,%1,%2,%3}, %4, adds, 1, 1, 0; }"    \
                 : "+r"(weights[0]), "+r"(weights[1]), "+r"(weights[2]), "+r"(weights[3]), \
                   "+l"(activations), "+r"(adds) \
                   WELTER_OPERANDS(6, 7, 8, 9) WELTER_LATER_FRAGMENTS_##tokens(WELTER_OPERANDS));          \
  }

/// If `adds` is 0, the product replaces the accumulator.
template <int Tokens>
requires(Tokens % 8 == 0 && Tokens <= 256)
__device__ __forceinline__ void wgmma(float* accumulator, std::uint32_t (&weights)[4], std::uint32_t descriptor, int adds) {
  constexpr std::uint64_t kEightRowStride = std::uint64_t{1024 / 16} << 32;
  constexpr std::uint64_t kSwizzle128Bytes = std::uint64_t{1} << 62;
  std::uint64_t activations = descriptor | kEightRowStride | kSwizzle128Bytes;
  WELTER_WGMMA(8) WELTER_WGMMA(16) WELTER_WGMMA(24) WELTER_WGMMA(32) WELTER_WGMMA(40) WELTER_WGMMA(48)
  WELTER_WGMMA(56) WELTER_WGMMA(64) WELTER_WGMMA(72) WELTER_WGMMA(80) WELTER_WGMMA(88) WELTER_WGMMA(96)
  WELTER_WGMMA(104) WELTER_WGMMA(112) WELTER_WGMMA(120) WELTER_WGMMA(128) WELTER_WGMMA(136) WELTER_WGMMA(144)
  WELTER_WGMMA(152) WELTER_WGMMA(160) WELTER_WGMMA(168) WELTER_WGMMA(176) WELTER_WGMMA(184) WELTER_WGMMA(192)
  WELTER_WGMMA(200) WELTER_WGMMA(208) WELTER_WGMMA(216) WELTER_WGMMA(224) WELTER_WGMMA(232) WELTER_WGMMA(240)
  WELTER_WGMMA(248) WELTER_WGMMA(256)
}
// clang-format on

}  // namespace welter::cuda::ptx
