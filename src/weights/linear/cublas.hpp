// Products of uncompressed matrices, by cuBLASLt.
//
// The library is opened on first use rather than linked: Welter then starts where it is missing, and uses the copy
// that PyTorch has already loaded instead of clashing with it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "welter/product.hpp"

namespace welter {

inline constexpr std::size_t kCublasWorkspaceBytes = std::size_t{32} << 20;

/// y = x Wᵀ + bias for any shape, stride and alignment, summed in FP32 throughout. The product has no epilogue.
/// `workspace` is aligned to 256 bytes; with less than kCublasWorkspaceBytes, a slower algorithm may run.
/// Thread-safe, and can be captured in a graph.
void cublas_multiply(const DenseView& weights, const Product& product, std::span<std::byte> workspace,
                     const Queue& queue);

/// One of cuBLASLt's ways to run one problem.
struct CublasAlgorithm {
  std::array<std::uint64_t, 8> opaque{};
};

/// Returns cuBLASLt's suggestions, its favourite first. They include algorithms that round partial sums to BF16, which
/// `cublas_multiply` never picks, so that a benchmark compares against the strongest baseline.
std::vector<CublasAlgorithm> cublas_algorithms(const DenseView& weights, const Product& product,
                                               std::size_t workspace_bytes, Device device);

/// The product by one of `cublas_algorithms`, found for the same sizes, strides and alignment.
void cublas_multiply(const DenseView& weights, const Product& product, const CublasAlgorithm& algorithm,
                     std::span<std::byte> workspace, const Queue& queue);

/// Returns 130100 for 13.1.0.
std::size_t cublas_version();

}  // namespace welter
