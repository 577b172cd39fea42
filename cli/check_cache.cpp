// The KV cache's part of `welter doctor --check`.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/bf16.hpp"
#include "base/synthetic.hpp"
#include "check.hpp"
#include "check_support.hpp"
#include "welter/kv_cache.hpp"

namespace welter::cli {
namespace {

constexpr int kPages = 12;
constexpr int kTokens = kPages * kKvPageTokens;
/// Each sequence is the start of the same pages.
constexpr int kLengths[] = {1, kTokens - 3, 40};
/// A GPU has one kernel for up to eight query heads on a key-value head, and another for more.
constexpr int kQueryHeads[] = {2, 9};
/// This spreads the scores of values that are about 0.02 in size.
constexpr float kScale = 200;

/// The first half fits its pages' patches, and the second half overflows into the pool.
std::vector<Bf16> cached_values(int channels, unsigned seed) {
  std::vector<Bf16> values = synthetic_weights("gaussian", kTokens, channels, seed);
  for (std::size_t at = 0; at < values.size(); at += at < values.size() / 2 ? 401 : 23) {
    values[at] = to_bf16(to_float(values[at]) * 0x1p-30F);
  }
  return values;
}

/// A cache of one key-value head.
class CacheCheck {
 public:
  CacheCheck(KvHeadSize size, bench::Rig& rig)
      : rig_(rig),
        size_(size),
        keys_(cached_values(size.keys, 1)),
        values_(is_latent() ? keys_ : cached_values(size.values, 2)),
        pages_(upload(std::vector<std::byte>(kPages * kv_page_bytes(1, size.keys, size.values)), rig)),
        pool_(upload(std::vector<std::byte>(kv_pool_bytes(size.keys, kPages * kv_page_sheets(1, size.keys))), rig)),
        cache_{.pages = pages_.span(),
               .pool = pool_.span(),
               .heads = 1,
               .head_size = size.keys,
               .value_size = size.values} {}

  void fill_and_read_back() {
    std::vector<std::int64_t> all_slots(kTokens);
    std::iota(all_slots.begin(), all_slots.end(), 0);
    const Buffer slots = upload(all_slots, rig_);
    const Buffer keys = upload(keys_, rig_);
    const Buffer values = upload(values_, rig_);
    kv_append(cache_, {keys.as<Bf16>(), values.as<Bf16>(), {slots.as<std::int64_t>(), kTokens}}, rig_.queue());
    rig_.fill(keys.span(), bench::kPoisonByte);
    rig_.fill(values.span(), bench::kPoisonByte);
    const Buffer table = block_table();
    kv_read_pages(cache_, {table.as<std::int32_t>(), kPages}, keys.as<Bf16>(), values.as<Bf16>(), rig_.queue());
    require(download<Bf16>(keys, std::ssize(keys_), rig_) == keys_ &&
                (is_latent() || download<Bf16>(values, std::ssize(values_), rig_) == values_),
            name_of("reading back"));
  }

  void attend(int query_heads) {
    const int rows = std::size(kLengths) * query_heads;
    const std::vector<Bf16> queries = synthetic_weights("gaussian", rows, size_.keys, 3);
    const Buffer queries_there = upload(queries, rig_);
    const Buffer lengths = upload(std::vector(std::begin(kLengths), std::end(kLengths)), rig_);
    const Buffer table = block_table();
    const Buffer out(sizeof(Bf16) * rows * size_.values, rig_.queue().device);
    rig_.fill(out.span(), bench::kPoisonByte);
    const KvAttention attention{.queries = queries_there.as<Bf16>(),
                                .out = out.as<Bf16>(),
                                .query_heads = query_heads,
                                .sequences = std::size(kLengths),
                                .block_table = table.as<std::int32_t>(),
                                .table_pages = kPages,
                                .lengths = lengths.as<std::int32_t>(),
                                .scale = kScale};
    const Buffer workspace(kv_attention_workspace_bytes(cache_, attention, rig_.queue().device), rig_.queue().device);
    kv_attend(cache_, attention, workspace.span(), rig_.queue());
    const std::vector<Bf16> found = download<Bf16>(out, std::int64_t{rows} * size_.values, rig_);
    for (std::size_t row = 0; row < found.size() / size_.values; ++row) {
      require(is_right(&queries[row * size_.keys], kLengths[row / query_heads], &found[row * size_.values]),
              name_of("attention"));
    }
  }

 private:
  [[nodiscard]] bool is_latent() const { return size_.keys == kKvLatentSize; }

  [[nodiscard]] std::string name_of(const char* step) const {
    return fmt::format("{} with keys of {} channels and values of {}", step, size_.keys, size_.values);
  }

  [[nodiscard]] Buffer block_table() const {
    std::vector<std::int32_t> table(std::size(kLengths) * kPages);
    for (std::size_t at = 0; at < table.size(); ++at) table[at] = static_cast<std::int32_t>(at % kPages);
    return upload(table, rig_);
  }

  /// It allows for rounding each softmax weight, and the output, to BF16.
  [[nodiscard]] bool is_right(const Bf16* query, std::size_t length, const Bf16* out) const {
    const std::size_t value_stride = values_.size() / kTokens;
    std::vector<double> weights(length);
    for (std::size_t token = 0; token < length; ++token) {
      double product = 0;
      for (int at = 0; at < size_.keys; ++at) product += to_float(query[at]) * to_float(keys_[token * size_.keys + at]);
      weights[token] = std::exp(kScale * product);
    }
    const double total = std::reduce(weights.begin(), weights.end());
    for (int channel = 0; channel < size_.values; ++channel) {
      double sum = 0;
      double magnitude = 0;
      for (std::size_t token = 0; token < length; ++token) {
        const double term = weights[token] / total * to_float(values_[token * value_stride + channel]);
        sum += term;
        magnitude += std::abs(term);
      }
      if (!(std::abs(to_float(out[channel]) - sum) <= (std::abs(sum) + magnitude) / 250)) return false;
    }
    return true;
  }

  bench::Rig& rig_;
  KvHeadSize size_;
  std::vector<Bf16> keys_;
  std::vector<Bf16> values_;
  Buffer pages_;
  Buffer pool_;
  KvCache cache_;
};

}  // namespace

std::string check_cache(Device device) {
  const auto rig = bench::make_rig(device, 0);
  for (const KvHeadSize size : kKvHeadSizes) {
    CacheCheck check(size, *rig);
    check.fill_and_read_back();
    for (const int query_heads : kQueryHeads) check.attend(query_heads);
  }
  return fmt::format("all {} head sizes come back bit for bit, and attention from them is right", kKvHeadSizes.size());
}

}  // namespace welter::cli
