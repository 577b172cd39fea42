// The RMS norm between two products. Another library's kernel in its place would not use PDL, and so would keep the
// second product from starting early.
#pragma once

#include "weights/cuda/norm.hpp"
#include "welter/device.hpp"

#pragma GCC visibility push(default)
namespace welter {

/// It takes one launch. On Hopper the next product may load its weights while this kernel and the one before it still
/// run, so that earlier kernel must not write those weights.
void add_rms_norm(const ResidualNorm& norm, const Queue& queue);

}  // namespace welter
#pragma GCC visibility pop
