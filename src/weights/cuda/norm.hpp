// The kernel behind welter/norm.hpp, for the host to launch.
#pragma once

#include "base/cuda/kernel_pointer.hpp"
#include "weights/norm.hpp"

namespace welter::cuda {

/// Takes a block for each token, with whole warps and a thread for this many of its values.
inline constexpr int kNormThreadValues = 16;
KernelPointer<ResidualNorm> add_rms_norm_kernel();

}  // namespace welter::cuda
