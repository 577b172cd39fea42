#include "weights/layout/codebook.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/prefix_code.hpp"

namespace welter::layout {
namespace {

/// The cost of an isolated patch, including the lane mask of its round and its average padding.
constexpr std::uint64_t kPatchBits = 56;
constexpr int kMinTableBits = 8;

/// A patch also stalls a whole warpgroup. Pricing it higher leaves a third as many, and costs 0.02 bits a weight. A
/// small matrix keeps the true price, since its table already costs that much.
std::uint64_t patch_price(std::uint64_t quads) { return quads >= 1 << 22 ? 200 : kPatchBits; }

/// A choice of which symbols get codewords, and of how long.
struct Candidate {
  int table_bits = 0;
  std::span<const Word> symbols;  // The rarest comes first.
  std::vector<int> lengths;
  std::uint64_t total_bits = std::numeric_limits<std::uint64_t>::max();
};

Candidate evaluate(std::span<const std::uint64_t> symbol_counts, std::uint64_t quads, std::span<const Word> symbols,
                   int table_bits) {
  std::vector<std::uint64_t> counts(symbols.size());
  std::ranges::transform(symbols, counts.begin(), [&](Word symbol) { return symbol_counts[symbol]; });
  std::ranges::sort(counts);
  Candidate candidate{table_bits, symbols, limited_code_lengths(counts, table_bits)};
  const std::uint64_t uncoded = quads - std::reduce(counts.begin(), counts.end());
  candidate.total_bits = std::inner_product(counts.begin(), counts.end(), candidate.lengths.begin(), std::uint64_t{0}) +
                         uncoded * (patch_price(quads) + table_bits) + (std::uint64_t{32} << table_bits);
  return candidate;
}

/// Every codeword takes at least one table entry from the common symbols, so rare symbols are better patched.
Candidate cheapest_candidate(std::span<const std::uint64_t> symbol_counts, std::span<const Word> rarest_first) {
  const std::uint64_t quads = std::reduce(symbol_counts.begin(), symbol_counts.end());
  Candidate best;
  for (int table_bits = kMaxCodeBits; table_bits >= kMinTableBits; --table_bits) {
    for (const int rarity_bits : {3, 4, 5, 6}) {
      const auto common = std::ranges::count_if(
          symbol_counts, [&](std::uint64_t count) { return count > quads >> (table_bits + rarity_bits); });
      const auto kept = std::clamp<std::ptrdiff_t>(common, 2, 3 << (table_bits - 2));
      Candidate candidate = evaluate(symbol_counts, quads, rarest_first.last(kept), table_bits);
      if (candidate.total_bits < best.total_bits) best = std::move(candidate);
    }
    if (best.table_bits != table_bits) break;
  }
  return best;
}

/// Gives a symbol without a codeword the cheapest one that it reaches by setting some of its ranks to 0.
Codeword borrow_codeword(const std::vector<Codeword>& own, Word symbol) {
  Codeword best = own[0];
  std::uint64_t best_bits = std::numeric_limits<std::uint64_t>::max();
  for (Word cleared = 1; cleared < 16; ++cleared) {
    Word other = symbol;
    for (int weight = 0; weight < 4; ++weight) other &= ~((cleared >> weight & 1) * 7 << 3 * weight);
    const std::uint64_t bits = own[other].length + count_ones(cleared) * kPatchBits;
    if (own[other].length != 0 && bits < best_bits) {
      best = own[other];
      best_bits = bits;
    }
  }
  return best;
}

}  // namespace

Codebook build_codebook(std::span<const std::uint64_t> symbol_counts) {
  // Symbol 0 ranks as the commonest whatever its count, so that there is always a codeword to borrow.
  std::vector<Word> rarest_first(kSymbols);
  std::iota(rarest_first.rbegin(), rarest_first.rend(), 0);
  std::stable_sort(rarest_first.begin(), rarest_first.end() - 1,
                   [&](Word left, Word right) { return symbol_counts[left] < symbol_counts[right]; });
  const Candidate chosen = cheapest_candidate(symbol_counts, rarest_first);
  std::vector<Word> symbols(chosen.symbols.begin(), chosen.symbols.end());
  std::ranges::stable_sort(symbols, {}, [&](Word symbol) { return symbol_counts[symbol]; });

  std::vector<Codeword> own(kSymbols);
  std::vector<Word> table(std::size_t{1} << chosen.table_bits);
  const std::vector<Word> bits = canonical_codewords(chosen.lengths);
  for (std::size_t index = symbols.size(); index-- > 0;) {
    const int length = chosen.lengths[index];
    const Codeword codeword{bits[index], static_cast<Word>(length), ranks_of(symbols[index])};
    own[symbols[index]] = codeword;
    for (std::size_t entry = codeword.bits; entry < table.size(); entry += std::size_t{1} << length) {
      table[entry] = Word{codeword.ranks} << 16 | codeword.length;
    }
  }

  Codebook codebook{own, std::move(table)};
  for (Word symbol = 0; symbol < kSymbols; ++symbol) {
    if (own[symbol].length == 0) codebook.codewords[symbol] = borrow_codeword(own, symbol);
  }
  return codebook;
}

}  // namespace welter::layout
