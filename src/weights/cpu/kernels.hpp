// The CPU's kernels, built once for each instruction set and chosen at run time.
#pragma once

#include <string_view>
#include <vector>

#include "base/simd/isa.hpp"
#include "weights/cpu/band.hpp"

namespace welter::cpu {

struct Kernels {
  std::string_view name;
  simd::Isa isa{};
  void (*multiply)(const Band& band, const BandProduct& product) = nullptr;
  /// Writes the band's rows of the whole row-major matrix at `weights`.
  void (*decode)(const Band& band, Bf16* weights) = nullptr;
};

/// Returns the kernels that this processor can run, slowest first.
std::vector<const Kernels*> supported_kernels();

/// Returns the fastest kernels, or those that the environment variable WELTER_PRODUCT_ISA names.
const Kernels& best_kernels();

extern const Kernels kPortableKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
#elif defined(__aarch64__)
extern const Kernels kNeonKernels;
#endif

}  // namespace welter::cpu
