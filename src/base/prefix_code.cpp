#include "base/prefix_code.hpp"

#include <algorithm>

#include "base/simt/bits.hpp"

namespace welter {

std::vector<int> limited_code_lengths(std::span<const std::uint64_t> counts, int limit) {
  std::vector<std::vector<bool>> is_leaf(limit);
  std::vector<std::uint64_t> deeper;
  std::vector<std::uint64_t> merged;
  for (auto& level : is_leaf) {
    std::size_t leaf = 0;
    std::size_t pair = 0;
    merged.clear();
    while (leaf < counts.size() || pair + 1 < deeper.size()) {
      const bool take_leaf =
          pair + 1 >= deeper.size() || (leaf < counts.size() && counts[leaf] <= deeper[pair] + deeper[pair + 1]);
      merged.push_back(take_leaf ? counts[leaf] : deeper[pair] + deeper[pair + 1]);
      level.push_back(take_leaf);
      if (take_leaf) {
        ++leaf;
      } else {
        pair += 2;
      }
    }
    deeper.swap(merged);
  }
  std::vector<int> lengths(counts.size());
  auto chosen = static_cast<std::ptrdiff_t>(2 * counts.size() - 2);
  for (auto level = is_leaf.rbegin(); level != is_leaf.rend(); ++level) {
    const auto leaves = std::count(level->begin(), level->begin() + chosen, true);
    std::for_each_n(lengths.begin(), leaves, [](int& length) { ++length; });
    chosen = 2 * (chosen - leaves);
  }
  return lengths;
}

std::vector<std::uint32_t> canonical_codewords(std::span<const int> lengths) {
  std::vector<std::uint32_t> codewords(lengths.size());
  std::uint64_t used = 0;  // The share of all codewords that is taken so far, out of 2^32.
  for (std::size_t index = lengths.size(); index-- > 0;) {
    codewords[index] = simt::reversed(static_cast<std::uint32_t>(used));
    used += std::uint64_t{1} << (32 - lengths[index]);
  }
  return codewords;
}

}  // namespace welter
