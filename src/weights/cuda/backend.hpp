// The operations on a GPU other than the GEMM. Nothing here may be called in a CPU-only build.
#pragma once

#include "base/gpu.hpp"
#include "weights/cuda/passes.hpp"
#include "weights/layout/backend.hpp"

namespace welter::cuda {

const layout::Backend& backend();

void copy_rows(const RowMap& map, const Queue& queue);

/// Turns each pair of a gate and an up value in `from`, which must be aligned to 4 bytes, into one output.
void apply_swiglu(Epilogue epilogue, const RowMap& map, const Queue& queue);

}  // namespace welter::cuda
