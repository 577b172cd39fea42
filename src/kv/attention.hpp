// What attention over the KV cache means, on any device: who sees which tokens, and how partial results add up.
#pragma once

#include <cfloat>
#include <cmath>

#include "kv/operations.hpp"

namespace welter::kv {

inline constexpr float kLog2E = 1.44269504F;

/// One query's softmax over some of its tokens. Scores are in units of log 2.
struct Softmax {
  float peak = -FLT_MAX;  ///< The largest score. It is finite, so that two empty parts can be merged.
  float weight = 0;       ///< The sum of 2 ^ (score - peak).

  /// What each part's weighted sums of values must be multiplied by before they are added.
  struct Scales {
    float mine;
    float theirs;
  };

  WELTER_HOST_DEVICE Scales merge(const Softmax& other) {
    const float higher = fmaxf(peak, other.peak);
    const Scales scales{exp2f(peak - higher), exp2f(other.peak - higher)};
    *this = {higher, weight * scales.mine + other.weight * scales.theirs};
    return scales;
  }
};

struct SequenceView {
  int length;
  int first_query;  ///< Among the query tokens of all sequences.
  int queries;
  bool is_valid;
  int first_page;  ///< The first page that any of the queries sees.
  int end_page;

  [[nodiscard]] WELTER_HOST_DEVICE int position(int query) const { return length - queries + query; }
};

/// A `KvAttention` that has been checked, with its defaults filled in.
struct Attention : KvAttention {
  PagedCache cache;
  float product_scale;  ///< A product times this is its score or, under a soft cap, the argument of tanh.

  /// The query heads that share one key-value head.
  [[nodiscard]] WELTER_HOST_DEVICE int group() const { return query_heads / cache.heads; }

  [[nodiscard]] WELTER_HOST_DEVICE SequenceView sequence(int index) const {
    const int first = query_starts != nullptr ? query_starts[index] : index * query_tokens;
    const int count = query_starts != nullptr ? query_starts[index + 1] - first : query_tokens;
    const bool is_valid = lengths[index] >= 0 && lengths[index] <= table_pages * kPageTokens && count <= query_tokens;
    const int length = is_valid ? lengths[index] : 0;
    return {length, first, count, is_valid, first_seen(length - count) / kPageTokens, ceil_div(length, kPageTokens)};
  }

  [[nodiscard]] WELTER_HOST_DEVICE int first_seen(int position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }

  [[nodiscard]] WELTER_HOST_DEVICE const std::int32_t* pages_of(int index) const {
    return block_table + std::int64_t{index} * table_pages;
  }

  [[nodiscard]] WELTER_HOST_DEVICE const Bf16* query(int token, int head) const {
    return queries + token * query_stride + head * cache.shape.key_channels;
  }

  [[nodiscard]] WELTER_HOST_DEVICE Bf16* output(int token, int head) const {
    return out + (std::int64_t{token} * query_heads + head) * cache.shape.value_channels;
  }

  [[nodiscard]] WELTER_HOST_DEVICE float capped(float scaled_product) const {
    return soft_cap * kLog2E * tanhf(scaled_product);
  }

  /// What a query's sums over all its tokens are multiplied by to give its output.
  [[nodiscard]] WELTER_HOST_DEVICE float output_scale(float peak, float weight, int head) const {
    Softmax whole{peak, weight};
    const float kept = sinks != nullptr ? whole.merge({sinks[head] * kLog2E, 1}).mine : 1;
    return whole.weight == 0 ? 0 : kept / whole.weight;
  }
};

}  // namespace welter::kv
