// The kernels behind welter/routing.hpp, for the host to launch.
#pragma once

#include "base/cuda/kernel_pointer.hpp"
#include "welter/routing.hpp"

namespace welter::cuda {

/// This kernel takes one block for each expert.
inline constexpr int kSortThreads = 1024;
KernelPointer<const std::int32_t* /*choices*/, int /*count*/, int /*top_k*/, RowOrder> sort_choices_kernel();

/// These give a thread to each piece of a token, of `kWidePiece` values or of one, and take any number of blocks.
inline constexpr int kRouteThreads = 128;
inline constexpr int kWidePiece = 8;
KernelPointer<Routes, const Bf16* /*x*/, Bf16* /*rows*/> spread_tokens_kernel(bool wide);
KernelPointer<Routes, const Bf16* /*rows*/, const float* /*weights*/, Bf16* /*y*/> combine_rows_kernel(bool wide);

}  // namespace welter::cuda
