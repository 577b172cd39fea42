#pragma once

#include "cuda/stored_warp.hpp"
#include "welter/device.hpp"

namespace welter::cuda {

/// Enqueues the decoding of chunks that are in device memory. Sets `*is_damaged` if a stream turns out unsound.
void decode_stored_chunks(const StoredChunk* chunks, unsigned count, int* is_damaged, const Queue& queue);

}  // namespace welter::cuda
