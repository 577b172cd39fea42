// The element types of safetensors.
#pragma once

#include <cstdint>
#include <string_view>

namespace welter::storage {

struct Dtype {
  std::string_view name;
  std::uint32_t bits = 0;
  std::uint32_t float_bytes = 0;    ///< What the float codec takes it as; 0 if that codec does not apply.
  std::uint32_t exponent_bits = 0;  ///< Of each such float, just below its sign.
};

/// Throws on an unknown name.
const Dtype& dtype_named(std::string_view name);

}  // namespace welter::storage
