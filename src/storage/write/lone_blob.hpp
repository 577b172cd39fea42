// One tensor as a blob in host memory, outside any file. The benchmarks time the codec through these.
#pragma once

#include "welter/bundle.hpp"

#pragma GCC visibility push(default)
namespace welter {

/// The most bytes that `encode_blob` can write: the tensor's size, and under 0.01% and 1 KiB more.
std::size_t max_blob_bytes(const TensorType& type);

/// Encodes `data` into `blob`, which has at least `max_blob_bytes`. Returns the bytes used.
std::size_t encode_blob(const TensorType& type, std::span<const std::byte> data, std::span<std::byte> blob,
                        int threads = 0);

/// As `TensorReader::read`, for a blob that `encode_blob` made.
void decode_blob(std::span<const std::byte> blob, std::span<std::byte> out, const Queue& queue = {});

}  // namespace welter
#pragma GCC visibility pop
