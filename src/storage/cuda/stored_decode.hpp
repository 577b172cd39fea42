#pragma once

#include "storage/cuda/stored_differences.hpp"
#include "storage/cuda/stored_warp.hpp"
#include "welter/device.hpp"

namespace welter::cuda {

/// Enqueues the decoding of chunks that are in device memory. Sets `*is_damaged` if a stream turns out unsound.
/// The first `float_chunks` become values. The others are the streams of difference chunks.
void decode_stored_chunks(const StoredChunk* chunks, unsigned count, unsigned float_chunks, int* is_damaged,
                          const Queue& queue);

/// Enqueues the step after that, which turns each chunk's base into its values. No two chunks may share an output.
void apply_differences(const StoredDifferences* chunks, unsigned count, int* is_damaged, const Queue& queue);

}  // namespace welter::cuda
