// The `stored` layout on a GPU. Each function enqueues one kernel over all chunks.
#pragma once

#include "weights/stored/chunk_encoder.hpp"

namespace welter::stored {

enum class Step {
  count,  ///< Adds to `Encoding::counts`.
  measure,
  write
};

void encode_on_gpu(Step step, const Encoding& encoding, const Queue& queue);
void decode_on_gpu(const StoredView& values, std::byte* out, const Queue& queue);

}  // namespace welter::stored
