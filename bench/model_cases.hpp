// Cases made of a model's own weights.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "cases.hpp"

namespace welter::bench {

/// `model` is a bundle, a model folder or a safetensors file. Without `shapes`, there is a case for each shape of BF16
/// matrix in it. With them, each case is a stack of bands of up to 2,048 rows, and a band is the model's next
/// matrix repeated sideways.
std::vector<Case> model_cases(const std::filesystem::path& model, std::span<const Shape> shapes);

}  // namespace welter::bench
