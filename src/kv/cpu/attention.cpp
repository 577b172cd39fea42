// Attention from the KV cache on a CPU, a page at a time. It is the reference for the kernel.
#include "kv/cpu/attention.hpp"

#include <array>
#include <vector>

#include "base/bf16.hpp"
#include "base/threads.hpp"

namespace welter::cpu {
namespace {

using kv::AttentionJob;
using kv::kPageTokens;

constexpr int kMostChannels = 256;
using Vector = std::array<float, kMostChannels>;
using DecodedSheet = std::array<Vector, kPageTokens>;

void decode(const kv::PagedCache& cache, std::int64_t page, int index, DecodedSheet& sheet) {
  std::array<std::byte, kv::kMostCorrectionBytes> plane;
  kv::decode_sheet(cache, page, index, plane.data(), [&](int token, int octet, const kv::Octet& decoded) {
    const auto values = std::bit_cast<std::array<Bf16, 8>>(decoded);
    std::ranges::transform(values, &sheet[token][8 * octet], to_float);
  });
}

/// One head of one query token.
struct Row {
  Vector query{};
  Vector sums{};
  float peak = kv::PartialAttention{}.peak;
  float weight = 0;

  void add(const AttentionJob& job, const Vector& key, const Vector& value) {
    const int channels = job.cache.shape.head_size;
    float product = 0;
#pragma omp simd reduction(+ : product)
    for (int channel = 0; channel < channels; ++channel) product += query[channel] * key[channel];
    const float score = job.score(product);
    const float shrink = score > peak ? std::exp2(peak - score) : 1;
    peak = std::fmax(peak, score);
    const float added = std::exp2(score - peak);
    weight = weight * shrink + added;
    for (int channel = 0; channel < channels; ++channel)
      sums[channel] = sums[channel] * shrink + added * value[channel];
  }
};

void attend_head(const AttentionJob& job, int index, int head) {
  const kv::SequenceView sequence = job.sequence(index);
  const int channels = job.cache.shape.head_size;
  const int group = job.group();
  const int row_count = std::max(sequence.queries, 0) * group;
  std::vector<Row> rows(row_count);
  for (int row = 0; row < row_count; ++row) {
    const Bf16* query = job.query(sequence.first_query + row / group, head * group + row % group);
    std::transform(query, query + channels, rows[row].query.begin(), to_float);
    if (!sequence.is_valid) rows[row].weight = NAN;
  }
  DecodedSheet keys;
  DecodedSheet values;
  for (int page = job.first_seen(sequence.position(0)) / kPageTokens; page * kPageTokens < sequence.length; ++page) {
    decode(job.cache, job.pages_of(index)[page], 2 * head, keys);
    decode(job.cache, job.pages_of(index)[page], 2 * head + 1, values);
    for (int row = 0; row < row_count; ++row) {
      const int position = sequence.position(row / group);
      const int first = std::max(job.first_seen(position) - page * kPageTokens, 0);
      const int end = std::min(position + 1 - page * kPageTokens, kPageTokens);
      for (int token = first; token < end; ++token) rows[row].add(job, keys[token], values[token]);
    }
  }
  for (int row = 0; row < row_count; ++row) {
    const int query_head = head * group + row % group;
    Bf16* out = job.output(sequence.first_query + row / group, query_head);
    for (int channel = 0; channel < channels; ++channel) {
      out[channel] = to_bf16(job.result({rows[row].peak, rows[row].weight, rows[row].sums[channel]}, query_head));
    }
  }
}

}  // namespace

void attend(const AttentionJob& job, const Queue& queue) {
#pragma omp parallel for schedule(dynamic) num_threads(thread_count(queue))
  for (int item = 0; item < job.sequences * job.cache.heads; ++item) {
    attend_head(job, item / job.cache.heads, item % job.cache.heads);
  }
}

}  // namespace welter::cpu
