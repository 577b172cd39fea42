// When a product's output counts as right. The checks on the CPU and on a GPU both use it.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "base/host_device.hpp"

namespace welter::bench {

/// One output, summed in FP32 by a plain loop that shares nothing with the kernels under test.
struct Expected {
  float value;
  float norm;  ///< The L2 norm of the terms, which bounds the error of any order of summing.
};

/// Outputs are filled with this byte before a product. Two of them make a finite BF16 value that no correct sum gives,
/// so an unwritten output shows even where NaN is the right answer.
inline constexpr int kPoisonByte = 0x7f;
inline constexpr float kPoison = 0x1.fep127F;

/// Returns the error as a fraction of the tolerance, which is half a BF16 step of the value plus 2⁻¹⁰ of the norm. An
/// output passes if this is at most 1.
WELTER_HOST_DEVICE float relative_error(float output, Expected expected) {
  // If the terms overflow, any sum is accepted.
  if (!(expected.norm <= FLT_MAX)) return output == kPoison ? FLT_MAX : 0;
  const float tolerance = 0x1p-8F * fabsf(expected.value) + 0x1p-10F * expected.norm + FLT_MIN;
  const float error = fabsf(output - expected.value) / tolerance;
  return error <= FLT_MAX ? error : FLT_MAX;
}

}  // namespace welter::bench
