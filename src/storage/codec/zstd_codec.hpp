// The codec for everything that is not floats: one Zstandard frame.
#pragma once

#include "base/bytes.hpp"

namespace welter::codec {

/// Encodes into `frame`, replacing its contents.
void encode_zstd(Bytes original, std::vector<std::byte>& frame);

/// Throws `Damaged` unless `frame` gives exactly as many bytes as `original` holds.
void decode_zstd(Bytes frame, MutableBytes original);

}  // namespace welter::codec
