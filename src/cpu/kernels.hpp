// The CPU's kernels, built once for each instruction set and chosen at run time.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/band.hpp"

namespace welter::cpu {

struct Kernels {
  std::string_view name;
  void (*multiply)(const Band& band, const BandProduct& product) = nullptr;
  /// Writes the band's rows of the whole row-major matrix at `weights`.
  void (*decode)(const Band& band, Bf16* weights) = nullptr;
};

/// Those that this processor can run, the fastest first. The last are portable.
const std::vector<Kernels>& supported_kernels();

/// The fastest, or those that the environment variable WELTER_PRODUCT_ISA names.
const Kernels& best_kernels();

Kernels portable_kernels();
#ifdef __x86_64__
Kernels avx2_kernels();
Kernels avx512_kernels();
#endif

}  // namespace welter::cpu
