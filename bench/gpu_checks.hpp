// The kernels behind the GPU's rig. rig.hpp says what each computes.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "tolerance.hpp"

namespace welter::bench {

struct Grid {
  int blocks;
  cudaStream_t stream;
};

/// `memory` is aligned to 16 bytes, and a shorter tail is left out. `sink` may be overwritten.
void launch_read(Grid grid, const void* memory, std::size_t bytes, unsigned long long* sink);

void launch_reference(Grid grid, const std::uint16_t* weights, const std::uint16_t* x, std::int64_t out_features,
                      std::int64_t in_features, std::int64_t tokens, Expected* expected);

/// Raises `worst` to the bits of the largest error. That works because floats that are not negative sort as their bits
/// do.
void launch_worst_error(Grid grid, const std::uint16_t* y, std::size_t outputs, const Expected* expected,
                        std::size_t period, unsigned long long* worst);

void launch_count_differences(Grid grid, const std::uint16_t* first, const std::uint16_t* second, std::size_t count,
                              unsigned long long* differences);

}  // namespace welter::bench
