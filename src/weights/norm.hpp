// The norm between two products. Another library's kernel there would keep the second from starting early.
#pragma once

#include <cstdint>

#include "welter/matrix.hpp"

#pragma GCC visibility push(default)
namespace welter {

inline constexpr std::int64_t kMostNormWidth = 16384;

/// sum = x + residual, and y = weight * sum / sqrt(mean(sum²) + epsilon), both rounded once from FP32.
/// Arrays are contiguous and aligned to 16 bytes, and an output may be one of the inputs.
struct ResidualNorm {
  const Bf16* x = nullptr;  ///< tokens x width, as are all but the weight.
  const Bf16* residual = nullptr;
  const Bf16* weight = nullptr;
  Bf16* y = nullptr;
  Bf16* sum = nullptr;
  std::int64_t tokens = 0;
  std::int64_t width = 0;  ///< A multiple of 8.
  float epsilon = 0;
};

/// One launch. On Hopper the next product loads its weights meanwhile, and even while the kernel before this one still
/// runs, so that kernel must not write them.
void add_rms_norm(const ResidualNorm& norm, const Queue& queue);

}  // namespace welter
#pragma GCC visibility pop
