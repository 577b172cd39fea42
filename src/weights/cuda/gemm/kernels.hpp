// The fused kernels, for the host to launch. `tile_tokens` is a width that the kernel has.
#pragma once

#include <type_traits>

#include "base/cuda/kernel_pointer.hpp"
#include "weights/cuda/gemm/arguments.hpp"
#include "weights/cuda/sm90/tensor_maps.hpp"

namespace welter::cuda {

using WgmmaKernel = KernelPointer<TensorMaps, FusedArguments>;
using MmaKernel = KernelPointer<FusedArguments>;

WgmmaKernel wgmma_kernel(Layout layout, int tile_tokens);
WgmmaKernel experts_kernel(Layout layout, int tile_tokens);

/// The second adds up a split of the first.
MmaKernel mma_kernel(Layout layout, int tile_tokens);
MmaKernel mma_reduction_kernel(int tile_tokens);

template <auto Has>
constexpr bool has_narrower(int tokens) {
  return tokens > kMinTileTokens && (Has(tokens - kMinTileTokens) || has_narrower<Has>(tokens - kMinTileTokens));
}

/// Calls `visitor` with `tile_tokens` as a constant. It must be one of the widths for which `Has` holds.
template <int Most, auto Has, class Visitor>
auto with_tile_tokens(int tile_tokens, const Visitor& visitor) {
  if constexpr (!Has(Most)) {
    return with_tile_tokens<Most - kMinTileTokens, Has>(tile_tokens, visitor);
  } else {
    if constexpr (has_narrower<Has>(Most)) {
      if (tile_tokens < Most) return with_tile_tokens<Most - kMinTileTokens, Has>(tile_tokens, visitor);
    }
    return visitor(std::integral_constant<int, Most>{});
  }
}

}  // namespace welter::cuda
