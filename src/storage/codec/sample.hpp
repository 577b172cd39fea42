// Looking at a few of a chunk's values.
#pragma once

#include <algorithm>

#include "base/bytes.hpp"
#include "storage/codec/float_format.hpp"

namespace welter::codec {

/// Visits about `wanted` values, as one row out of every so many, and returns their number. Which row is scrambled,
/// since a fixed stride would keep meeting the same columns of a matrix.
template <class T, class Visit>
std::size_t sample(Bytes values, std::size_t wanted, Visit visit) {
  const std::size_t rows = values.size() / sizeof(T) / kGroupColumns;
  const std::size_t stride = std::max<std::size_t>(rows * kGroupColumns / wanted, 1);
  for (std::size_t stratum = 0; stratum < rows / stride; ++stratum) {
    const std::size_t scrambled = stratum * stratum * 0x9e3779b97f4a7c15 >> 32;
    const std::byte* row = values.data() + (stratum * stride + (scrambled * stride >> 32)) * kGroupColumns * sizeof(T);
#pragma GCC unroll 8
    for (std::size_t column = 0; column < kGroupColumns; ++column) visit(integer_at<T>(row + column * sizeof(T)));
  }
  return rows / stride * kGroupColumns;
}

}  // namespace welter::codec
