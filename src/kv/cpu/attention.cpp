// Attention from the KV cache on a CPU, a page at a time. It is the reference for the kernel.
#include "kv/cpu/attention.hpp"

#include <array>
#include <vector>

#include "base/bf16.hpp"
#include "base/threads.hpp"

namespace welter::cpu {
namespace {

using kv::Attention;
using kv::kPageTokens;

using Vector = std::array<float, kKvLatentSize>;  // No head is wider.
using DecodedPage = std::array<Vector, kPageTokens>;

/// Leaves `values` alone if the head is latent.
void decode(const kv::PagedCache& cache, std::int64_t page, int head, DecodedPage& keys, DecodedPage& values) {
  std::array<std::byte, kv::kMostCorrectionBytes> plane;
  for (int sheet = 0; sheet < cache.shape.sheets(); ++sheet) {
    const int index = head * cache.shape.sheets() + sheet;
    const int first_channel = cache.shape.first_channel(cache.slice_of(sheet), cache.kind_of(sheet));
    DecodedPage& tokens = cache.shape.holds_keys(cache.kind_of(sheet)) ? keys : values;
    kv::decode_sheet(cache, page, index, plane.data(), [&](int token, int octet, const kv::Octet& decoded) {
      const auto channels = std::bit_cast<std::array<Bf16, 8>>(decoded);
      std::ranges::transform(channels, &tokens[token][first_channel + 8 * octet], to_float);
    });
  }
}

/// One head of one query token.
struct Row {
  Vector query{};
  Vector sums{};
  float peak = kv::Softmax{}.peak;
  float weight = 0;

  void add(const Attention& attention, const Vector& key, const Vector& value) {
    const int channels = attention.cache.shape.key_channels;
    float product = 0;
#pragma omp simd reduction(+ : product)
    for (int channel = 0; channel < channels; ++channel) product += query[channel] * key[channel];
    product *= attention.product_scale;
    const float score = attention.soft_cap > 0 ? attention.capped(product) : product;
    const float shrink = score > peak ? std::exp2(peak - score) : 1;
    peak = std::fmax(peak, score);
    const float added = std::exp2(score - peak);
    weight = weight * shrink + added;
    for (int channel = 0; channel < attention.cache.shape.value_channels; ++channel) {
      sums[channel] = sums[channel] * shrink + added * value[channel];
    }
  }
};

void attend_head(const Attention& attention, int index, int head) {
  const kv::SequenceView sequence = attention.sequence(index);
  const kv::HeadShape shape = attention.cache.shape;
  const int group = attention.group();
  const int row_count = std::max(sequence.queries, 0) * group;
  std::vector<Row> rows(row_count);
  for (int row = 0; row < row_count; ++row) {
    const Bf16* query = attention.query(sequence.first_query + row / group, head * group + row % group);
    std::transform(query, query + shape.key_channels, rows[row].query.begin(), to_float);
    if (!sequence.is_valid) rows[row].weight = NAN;
  }
  DecodedPage keys;
  DecodedPage own_values;
  const DecodedPage& values = shape.is_latent() ? keys : own_values;
  for (int page = sequence.first_page; page < sequence.end_page; ++page) {
    decode(attention.cache, attention.pages_of(index)[page], head, keys, own_values);
    for (int row = 0; row < row_count; ++row) {
      const int position = sequence.position(row / group);
      const int first = std::max(attention.first_seen(position) - page * kPageTokens, 0);
      const int end = std::min(position + 1 - page * kPageTokens, kPageTokens);
      for (int token = first; token < end; ++token) rows[row].add(attention, keys[token], values[token]);
    }
  }
  for (int row = 0; row < row_count; ++row) {
    const int query_head = head * group + row % group;
    Bf16* out = attention.output(sequence.first_query + row / group, query_head);
    const float scale = attention.output_scale(rows[row].peak, rows[row].weight, query_head);
    for (int channel = 0; channel < shape.value_channels; ++channel) {
      out[channel] = to_bf16(rows[row].sums[channel] * scale);
    }
  }
}

}  // namespace

void attend(const Attention& attention, const Queue& queue) {
#pragma omp parallel for schedule(dynamic) num_threads(thread_count(queue))
  for (int item = 0; item < attention.sequences * attention.cache.heads; ++item) {
    attend_head(attention, item / attention.cache.heads, item % attention.cache.heads);
  }
}

}  // namespace welter::cpu
