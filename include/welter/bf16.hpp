#pragma once

#include <cstdint>

namespace welter {

/// The bits of one BF16 value.
using Bf16 = std::uint16_t;

}  // namespace welter
