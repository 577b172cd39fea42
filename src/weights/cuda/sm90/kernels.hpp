// The Hopper kernels, for the host to launch. `tile_tokens` must be a width that the kernel is compiled for.
#pragma once

#include "base/cuda/kernel_pointer.hpp"
#include "weights/cuda/gemm/arguments.hpp"
#include "weights/cuda/sm90/tensor_maps.hpp"
#include "weights/cuda/sm90/widths.hpp"

namespace welter::cuda {

using WgmmaKernel = KernelPointer<TensorMaps, GemmArguments>;

WgmmaKernel wgmma_kernel(Layout layout, int tile_tokens);
WgmmaKernel experts_kernel(Layout layout, int tile_tokens);
WgmmaKernel relay_kernel(Layout layout, int tile_tokens);  ///< Where a launch `takes_relay`.

// These exist where `has_following_kernel`.
WgmmaKernel following_wgmma_kernel(int tile_tokens);
WgmmaKernel following_experts_kernel(int tile_tokens);

}  // namespace welter::cuda
