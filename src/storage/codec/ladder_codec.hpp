// The codec for BF16 that was made from block-scaled FP8. A block of such values has only eight different mantissas,
// whatever its scale was and however the product was rounded. So each value is a rung of its block's ladder.
#pragma once

#include "base/bytes.hpp"
#include "storage/codec/chunk.hpp"
#include "storage/codec/kernels.hpp"

namespace welter::codec {

/// A quick test of whether ladders are worth trying. Weights that were trained in BF16 fail it.
bool may_fit_ladders(Bytes original, const Contents& contents);

/// Encodes into `chunk`, replacing its contents. Returns false if the values fit none of the usual block shapes.
bool encode_ladders(const Kernels& kernels, Bytes original, const Contents& contents, std::vector<std::byte>& chunk);

void decode_ladders(const Kernels& kernels, Bytes chunk, MutableBytes original);

}  // namespace welter::codec
