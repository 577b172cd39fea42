// The fused kernels, for the host to launch. `tile_tokens` is a width that the kernel has.
#pragma once

#include <type_traits>

#include "cuda/fused/arguments.hpp"

namespace welter::cuda {

/// Takes ActivationMaps and FusedArguments.
const void* wgmma_kernel(Layout layout, int tile_tokens);

/// These take FusedArguments. The second adds up a split of the first.
const void* mma_kernel(Layout layout, int tile_tokens);
const void* mma_sum_kernel(int tile_tokens);

/// Calls `visitor` with `tile_tokens`, a power of two, as a constant.
template <int Most, class Visitor>
const void* with_tile_tokens(int tile_tokens, const Visitor& visitor) {
  if constexpr (Most > kMinTileTokens) {
    if (tile_tokens < Most) return with_tile_tokens<Most / 2>(tile_tokens, visitor);
  }
  return visitor(std::integral_constant<int, Most>{});
}

}  // namespace welter::cuda
