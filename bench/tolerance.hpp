// When a product's output counts as right. Shared by the CPU's checks and the GPU's.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "base/host_device.hpp"

namespace welter::bench {

/// One output, summed in FP32 by a plain loop that shares nothing with the kernels under test.
struct Expected {
  float value;
  float norm;  ///< The root of the sum of the squared terms, to which the error of any order of summing is bound.
};

/// Outputs are filled with this byte before a product. Twice over it is a finite BF16 that no honest sum gives, so an
/// unwritten output shows even where NaN is the right answer.
inline constexpr int kPoisonByte = 0x7f;
inline constexpr float kPoison = 0x1.fep127F;

/// The error as a share of the tolerance: half a BF16 step of the value, plus 2⁻¹⁰ of the norm. At most 1 passes.
WELTER_HOST_DEVICE float relative_error(float output, Expected expected) {
  if (!(expected.norm <= FLT_MAX)) return output == kPoison ? FLT_MAX : 0;  // The terms overflow: any sum is fair.
  const float tolerance = 0x1p-8F * fabsf(expected.value) + 0x1p-10F * expected.norm + FLT_MIN;
  const float error = fabsf(output - expected.value) / tolerance;
  return error <= FLT_MAX ? error : FLT_MAX;
}

}  // namespace welter::bench
