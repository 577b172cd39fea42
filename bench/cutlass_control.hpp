// The baseline for the mma.sync kernels: CUTLASS's GEMMs for Ampere, which use the same instructions on any GPU.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "welter/product.hpp"

namespace welter::bench {

struct CutlassGemm {
  std::string name;
  std::function<void(const Bf16* weights)> launch;
};

/// Returns the tiles and splits that may be fastest for this product, among those that fit into a block's shared
/// memory. Each owns its workspace. Throws for a shape that CUTLASS does not take. Only a build that was given
/// CUTLASS's headers has this function.
std::vector<CutlassGemm> cutlass_gemms(const DenseView& shape, const Product& product, const Queue& queue);

}  // namespace welter::bench
