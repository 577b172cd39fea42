// The codec for floats that are close to those of a base.
#pragma once

#include "base/bytes.hpp"
#include "storage/codec/chunk.hpp"
#include "storage/codec/kernels.hpp"

namespace welter::codec {

/// Encodes into `chunk`, replacing its contents. `original` holds at least kLanes floats, and `base` has the same size.
void encode_differences(const Kernels& kernels, Bytes original, Bytes base, const Contents& contents,
                        std::vector<std::byte>& chunk);

/// Throws `Damaged` unless the parts of `chunk` fit in it and describe `original_bytes`.
DeltaChunkMap map_differences(Bytes chunk, std::size_t original_bytes);

/// `base` is as long as `original`, and may be the same memory.
void decode_differences(const Kernels& kernels, Bytes chunk, Bytes base, MutableBytes original);

}  // namespace welter::codec
