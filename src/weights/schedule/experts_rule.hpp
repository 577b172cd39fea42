#pragma once

#include "welter/product.hpp"

namespace welter {

/// The schedule of the Hopper kernel for experts. Only the GPU knows the routing, so this goes by an expert's average.
Schedule hopper_experts_schedule(const MatrixInfo& experts, std::int64_t tokens, int groups, const GpuProperties& gpu);

}  // namespace welter
