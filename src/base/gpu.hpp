// Whether this build, and a given GPU, can run Welter's kernels.
#pragma once

#include "welter/device.hpp"

namespace welter {

/// Throws for a GPU that does not exist or is too old for the kernels. The CPU is always supported.
void require_supported(Device device);

namespace cuda {

/// False in a CPU-only build. Callers of CUDA code test it with `if constexpr`, so that they still link in that build.
#ifdef WELTER_HAS_CUDA
inline constexpr bool kBuilt = true;
#else
inline constexpr bool kBuilt = false;
#endif

}  // namespace cuda
}  // namespace welter
