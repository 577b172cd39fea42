// Choosing how to code a chunk's differences. Integers only, so that every machine makes the same choices.
#pragma once

#include "base/bytes.hpp"
#include "storage/codec/chunk.hpp"
#include "storage/codec/kernels.hpp"

namespace welter::codec {

/// A matrix with longer rows than this gets no scales for its rows and columns.
inline constexpr std::uint32_t kMaxRowValues = 1U << 24;

/// How far the values of each row and column have moved, in eighths of an octave. Either list may be empty.
struct Scales {
  std::size_t row_values = 1;
  std::size_t first_column = 0;
  std::vector<std::uint8_t> rows{};
  std::vector<std::uint8_t> columns{};
};

/// `values` is a multiple of kLanes floats, and `base` is at least as long.
Grid plan_grid(const Kernels& kernels, Bytes values, Bytes base, const Contents& contents);

/// A list is empty unless it saves more bytes than it takes.
Scales plan_scales(Bytes symbols, const Contents& contents);

/// The lowest score of each class, from 0. There is one class, unless several save more bytes than they take.
std::vector<std::uint8_t> plan_classes(Bytes symbols, Bytes scores);

}  // namespace welter::codec
