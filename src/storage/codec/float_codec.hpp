// The codec for floats of 1, 2 or 4 bytes: rANS over exponents and leading mantissa bits, the rest packed.
#pragma once

#include "base/bytes.hpp"
#include "storage/codec/kernels.hpp"

namespace welter::codec {

/// Encodes into `chunk`, replacing its contents. `original` holds at least one group of values.
void encode_floats(const Kernels& kernels, Bytes original, std::uint32_t value_bytes, std::vector<std::byte>& chunk);

/// Throws `Damaged` unless the parts of `chunk` fill it exactly and describe `original_bytes`.
FloatChunkMap map_floats(Bytes chunk, std::size_t original_bytes);

void decode_floats(const Kernels& kernels, Bytes chunk, MutableBytes original);

}  // namespace welter::codec
