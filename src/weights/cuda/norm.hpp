// The kernel behind weights/linear/norm.hpp, for the host to launch.
#pragma once

#include <cstdint>

#include "base/cuda/kernel_pointer.hpp"
#include "welter/bf16.hpp"

namespace welter {

inline constexpr std::int64_t kMostNormWidth = 16384;

/// sum = x + residual, and y = weight * sum / sqrt(mean(sum²) + epsilon), both rounded once from FP32.
/// Arrays are contiguous and aligned to 16 bytes, and an output may be one of the inputs.
struct ResidualNorm {
  const Bf16* x = nullptr;  ///< Every array but the weight is tokens x width.
  const Bf16* residual = nullptr;
  const Bf16* weight = nullptr;
  Bf16* y = nullptr;
  Bf16* sum = nullptr;
  std::int64_t tokens = 0;
  std::int64_t width = 0;  ///< This must be a multiple of 8.
  float epsilon = 0;
};

namespace cuda {

/// The kernel takes one block of whole warps for each token, with one thread for this many of its values.
inline constexpr int kNormThreadValues = 16;
KernelPointer<ResidualNorm> add_rms_norm_kernel();

}  // namespace cuda
}  // namespace welter
