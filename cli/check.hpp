// The two halves of `welter doctor --check`: whether a device's kernels are right, and whether packing pays on it.
#pragma once

#include <string>

#include "welter/matrix.hpp"

namespace welter::cli {

/// Runs all that works on a matrix of this layout, by every schedule that the rule or the tuner might choose, and
/// compares the results with a plain loop's. Returns what was checked, or throws on the first wrong result.
std::string check_layout(Layout layout, Device device);

/// Fills a KV cache of each head size, reads it back, and compares attention from it with a plain loop's.
std::string check_cache(Device device);

/// Times a large matrix in this layout against an uncompressed one. Returns the speed-ups and what they mean.
std::string measure_gain(Layout layout, Device device);

/// A GPU's `full-decode` needs cuBLAS. PyTorch brings its own, so it is no problem if this program finds none.
bool has_cublas();

}  // namespace welter::cli
