// Cases made of a model's own weights.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "cases.hpp"

namespace welter::bench {

/// `model` is a bundle, a model folder or a safetensors file. Without `shapes`, there is a case for each shape of BF16
/// matrix in it. With them, each case is a stack of bands, and a band is one of those matrices repeated sideways.
std::vector<Case> model_cases(const std::filesystem::path& model, std::span<const Shape> shapes);

}  // namespace welter::bench
