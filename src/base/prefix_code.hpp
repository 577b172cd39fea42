// Building prefix codes whose codewords have a limited length.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace welter {

/// Finds optimal lengths of at most `limit` bits by package-merge. `counts` has 2 to 2^limit entries in ascending
/// order.
std::vector<int> limited_code_lengths(std::span<const std::uint64_t> counts, int limit);

/// The canonical codewords of these lengths, which are in descending order. A codeword's first bit is its lowest.
std::vector<std::uint32_t> canonical_codewords(std::span<const int> lengths);

}  // namespace welter
