// What attention over the KV cache means, on any device: who sees which tokens, and how partial results add up.
#pragma once

#include <cfloat>
#include <cmath>

#include "kv/jobs.hpp"

namespace welter::kv {

inline constexpr float kLog2E = 1.44269504F;

/// One channel of one query over some of its tokens. Scores are in units of log 2.
struct PartialAttention {
  float peak = -FLT_MAX;  ///< The largest score. It is finite, so that two empty parts can be merged.
  float weight = 0;       ///< The sum of 2 ^ (score - peak).
  float sum = 0;          ///< The same sum, with each term times its value.

  WELTER_HOST_DEVICE void merge(const PartialAttention& other) {
    const float higher = fmaxf(peak, other.peak);
    const float mine = exp2f(peak - higher);
    const float theirs = exp2f(other.peak - higher);
    *this = {higher, weight * mine + other.weight * theirs, sum * mine + other.sum * theirs};
  }
};

struct SequenceView {
  int length;
  int first_query;  ///< Among the query tokens of all sequences.
  int queries;
  bool is_valid;

  [[nodiscard]] WELTER_HOST_DEVICE int position(int query) const { return length - queries + query; }
};

/// A `KvAttention` that has been checked, with its defaults filled in.
struct AttentionJob : KvAttention {
  PagedCache cache;

  [[nodiscard]] WELTER_HOST_DEVICE int group() const { return query_heads / cache.heads; }

  [[nodiscard]] WELTER_HOST_DEVICE SequenceView sequence(int index) const {
    const int first = query_starts != nullptr ? query_starts[index] : index * query_tokens;
    const int count = query_starts != nullptr ? query_starts[index + 1] - first : query_tokens;
    const bool is_valid = lengths[index] >= 0 && lengths[index] <= table_pages * kPageTokens && count <= query_tokens;
    return {is_valid ? lengths[index] : 0, first, count, is_valid};
  }

  [[nodiscard]] WELTER_HOST_DEVICE int first_seen(int position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }

  [[nodiscard]] WELTER_HOST_DEVICE const std::int32_t* pages_of(int index) const {
    return block_table + std::int64_t{index} * table_pages;
  }

  [[nodiscard]] WELTER_HOST_DEVICE const Bf16* query(int token, int head) const {
    return queries + token * query_stride + head * cache.shape.head_size;
  }

  [[nodiscard]] WELTER_HOST_DEVICE Bf16* output(int token, int head) const {
    return out + (std::int64_t{token} * query_heads + head) * cache.shape.head_size;
  }

  [[nodiscard]] WELTER_HOST_DEVICE float score(float product) const {
    return soft_cap > 0 ? soft_cap * kLog2E * tanhf(product * (scale / soft_cap)) : product * (scale * kLog2E);
  }

  [[nodiscard]] WELTER_HOST_DEVICE float result(PartialAttention whole, int head) const {
    if (sinks != nullptr) whole.merge({sinks[head] * kLog2E, 1, 0});
    return whole.weight == 0 ? 0 : whole.sum / whole.weight;
  }
};

}  // namespace welter::kv
