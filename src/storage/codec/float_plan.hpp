// Choosing, from a sample, how to code a chunk of floats.
#pragma once

#include <optional>

#include "base/bytes.hpp"
#include "storage/codec/levels.hpp"

namespace welter::codec {

struct FloatPlan {
  Cut cut;
  Counts counts = {};  ///< Of the sample's symbols.
};

/// `values` is one or more whole groups. The plan codes any values: what the sample missed only costs more.
FloatPlan plan_floats(Bytes values, std::uint32_t value_bytes);

/// Counts to fit a table to, for a stretch of a stream. They are never all 0.
Counts sample_symbols(Bytes symbols, std::size_t stream_symbols);

/// Counts from a sample of a tail's plane, if coding it saves enough over packing it at `bits` to be worth the time.
std::optional<Counts> plan_tail_plane(Bytes fields, int bits);

}  // namespace welter::codec
