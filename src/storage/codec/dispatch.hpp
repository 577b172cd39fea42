// Choosing the kernels for this processor.
#pragma once

#include <vector>

#include "base/bytes.hpp"
#include "storage/codec/kernels.hpp"

namespace welter::codec {

/// The sets that this processor runs, slowest first.
std::vector<const Kernels*> supported_kernels();

/// The fastest set, or the one that the environment variable WELTER_CODEC_ISA names.
const Kernels& best_kernels();

inline std::uint64_t checksum(Bytes bytes) { return best_kernels().checksum(bytes.data(), bytes.size()); }

}  // namespace welter::codec
