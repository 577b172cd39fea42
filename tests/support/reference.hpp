// Products in float64, and how far from them a result may lie.
#pragma once

#include <cmath>

#include "base/bf16.hpp"
#include "support/on_device.hpp"

namespace welter::testing {

struct Expected {
  double value = 0;
  double tolerance = 0;
};

/// One output. BF16 rounds it by up to 2⁻⁸ of its size; summing in FP32 errs by far less than 2⁻¹⁸ of its terms'.
/// cuBLAS may round once more, before it adds the bias.
inline Expected expected_output(const HostMatrix& matrix, std::int64_t row, const Bf16* x, Bf16 bias, bool by_cublas) {
  double sum = to_float(bias);
  double magnitude = std::abs(sum);
  for (std::int64_t column = 0; column < matrix.in_features; ++column) {
    const double term = double{to_float(matrix.values[row * matrix.in_features + column])} * to_float(x[column]);
    sum += term;
    magnitude += std::abs(term);
  }
  const double rounded = std::abs(sum) + (by_cublas && bias != 0 ? std::abs(sum - to_float(bias)) : 0);
  return {sum, 0x1p-8 * rounded + 0x1p-18 * magnitude};
}

/// silu's slope is at most 1.1, and two more roundings follow.
inline Expected expected_swiglu(const Expected& gate, const Expected& up) {
  const double silu = gate.value / (1 + std::exp(-gate.value));
  const double widest = (std::abs(silu) + 1.1 * gate.tolerance) * (std::abs(up.value) + up.tolerance);
  return {silu * up.value, widest * (1 + 0x1.1p-7) - std::abs(silu * up.value)};
}

/// Passes if every output is within its tolerance. A NaN is not.
inline ::testing::AssertionResult agrees(const std::vector<Bf16>& outputs, const std::vector<Expected>& expected) {
  for (std::size_t index = 0; index < expected.size(); ++index) {
    const float found = to_float(outputs.at(index));
    if (!(std::abs(found - expected[index].value) <= expected[index].tolerance)) {
      return ::testing::AssertionFailure()
             << "output " << index << " is " << found << ", not " << expected[index].value;
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace welter::testing
