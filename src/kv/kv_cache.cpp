// kv_cache.hpp: checks each call, and gives its work to the device.
#include "welter/kv_cache.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <climits>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "base/gpu.hpp"
#include "base/threads.hpp"
#include "kv/cpu/attention.hpp"
#include "kv/cuda/kernels.hpp"
#include "kv/overflows.hpp"
#include "welter/error.hpp"

namespace welter {
namespace {

using kv::OverflowPool;
using kv::PagedCache;

// These keep every index of a kernel within 32 bits.
constexpr int kMostHeads = 1 << 12;
constexpr int kMostLayers = 1 << 20;
constexpr int kMostEntries = 1 << 28;
constexpr int kMostTablePages = 1 << 26;
constexpr int kMostSplits = 1 << 12;
constexpr int kMostRows = 8 * 65535;  ///< Of one key-value head in one sequence. A grid has at most 65,535 layers.

void require_range(std::string_view name, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value < least || value > most)
    throw Error(fmt::format("{} is {}, and must be {} to {}", name, value, least, most));
}

void require_array(std::string_view name, const void* array, std::size_t alignment_bytes = 16) {
  if (array == nullptr) throw Error(fmt::format("{} is null", name));
  if (reinterpret_cast<std::uintptr_t>(array) % alignment_bytes != 0) {
    throw Error(fmt::format("{} is not aligned to {} bytes", name, alignment_bytes));
  }
}

std::int64_t checked_stride(std::string_view name, std::int64_t stride, std::int64_t token_values) {
  if (stride == 0) return token_values;
  if (stride < token_values || stride % 8 != 0) {
    throw Error(fmt::format("{} is {}, and must be a multiple of 8 and at least {}", name, stride, token_values));
  }
  return stride;
}

kv::HeadShape checked_shape(int head_size, int value_size = 0) {
  for (const auto& [keys, values] : kKvHeadSizes) {
    if (keys == head_size && (values == value_size || value_size == 0)) return {keys, values};
  }
  const auto name_of = [](int keys, int values) {
    return keys == values || values == 0 ? fmt::format("{}", keys) : fmt::format("{} with values of {}", keys, values);
  };
  std::string known;
  for (const auto& [keys, values] : kKvHeadSizes) known += (known.empty() ? "" : ", ") + name_of(keys, values);
  throw Error(
      fmt::format("a packed KV cache takes no head size of {}, but only {}", name_of(head_size, value_size), known));
}

PagedCache checked(const KvCache& cache) {
  const std::size_t page_bytes = kv_page_bytes(cache.heads, cache.head_size, cache.value_size);
  require_range("layer", cache.layer, 0, kMostLayers);
  require_array("pages", cache.pages.data());
  require_array("pool", cache.pool.data());
  if (cache.pages.empty() || cache.pages.size() % page_bytes != 0) {
    throw Error(
        fmt::format("pages has {} bytes, which is not one or more pages of {}", cache.pages.size(), page_bytes));
  }
  require_range("the pool's size in bytes", cache.pool.size(), kv_pool_bytes(cache.head_size, 0),
                kv_pool_bytes(cache.head_size, kMostEntries));
  const kv::HeadShape shape = checked_shape(cache.head_size, cache.value_size);
  const int entry_bytes = OverflowPool::entry_bytes_for(shape);
  const auto entries = static_cast<int>((cache.pool.size() - OverflowPool::kHeaderBytes) / entry_bytes);
  const auto pages = static_cast<std::int64_t>(cache.pages.size() / page_bytes);
  const auto spill_entries = static_cast<int>(std::min<std::size_t>(cache.spill.size() / entry_bytes, kMostEntries));
  if (!cache.spill.empty()) {
    require_array("spill", cache.spill.data());
    require_array("spill_counts", cache.spill_counts, 8);
  }
  const OverflowPool pool{cache.pool.data(),  entries,       entry_bytes,
                          cache.spill.data(), spill_entries, cache.spill_counts};
  return {cache.pages.data(), pages, cache.heads, shape, cache.layer, pool, cache.hides_losses};
}

/// Checks the sizes, but no pointer. The result does not refer to the cache's memory.
kv::Attention checked_sizes(const KvCache& cache, const KvAttention& given) {
  kv::Attention attention{given, {}, 0};
  require_range("heads", cache.heads, 1, kMostHeads);
  attention.cache.heads = cache.heads;
  attention.cache.shape = checked_shape(cache.head_size, cache.value_size);
  require_range("query_heads", attention.query_heads, 1, kMostHeads);
  if (attention.query_heads % cache.heads != 0) {
    throw Error(fmt::format("{} query heads cannot share {} key-value heads", attention.query_heads, cache.heads));
  }
  require_range("query_tokens", attention.query_tokens, 1, kMostRows / attention.group());
  require_range("table_pages", attention.table_pages, 1, kMostTablePages);
  require_range("window", attention.window, 0, INT_MAX);
  require_range("splits", attention.splits, 0, kMostSplits);
  require_range("sequences", attention.sequences, 0,
                INT_MAX / 2 / attention.query_heads / attention.query_tokens / std::max(attention.splits, 1));
  require_range("sequences x table_pages", std::int64_t{attention.sequences} * attention.table_pages, 0, INT_MAX / 2);
  if (!std::isfinite(attention.scale)) throw Error("scale is not finite");
  if (!std::isfinite(attention.soft_cap) || attention.soft_cap < 0) throw Error("soft_cap is negative or not finite");
  attention.query_stride =
      checked_stride("query_stride", attention.query_stride, attention.query_heads * cache.head_size);
  if (attention.scale == 0) attention.scale = 1 / std::sqrt(static_cast<float>(cache.head_size));
  attention.product_scale =
      attention.soft_cap > 0 ? attention.scale / attention.soft_cap : attention.scale * kv::kLog2E;
  return attention;
}

/// What only a CPU can check of the pages that a call names.
class PageChecker {
 public:
  explicit PageChecker(const PagedCache& cache) : pages_(cache.pages) {}

  void write(std::int64_t page) {
    read(page);
    written_.insert(page);
  }

  void read(std::int64_t page) const {
    require_range("a page's number", page, 0, pages_ - 1);
    if (written_.contains(page)) throw Error(fmt::format("page {} is written, and named again, in one call", page));
  }

 private:
  std::int64_t pages_;
  std::unordered_set<std::int64_t> written_;
};

template <class Operation>
void run(const Operation& operation, const Queue& queue) {
  require_supported(queue.device);
  const int page_sheets = operation.cache.page_sheets();
  require_range("the number of tokens or pages", operation.items, 0, INT_MAX / page_sheets);
  if (operation.items == 0) return;
  if (queue.device.is_cuda()) {
    if constexpr (cuda::kBuilt) cuda::run_on_sheets(operation, queue);
    return;
  }
  const std::int64_t sheets = operation.items * page_sheets;
#pragma omp parallel for num_threads(cpu::thread_count(queue)) if (sheets > 256)
  for (std::int64_t sheet = 0; sheet < sheets; ++sheet) {
    std::array<std::byte, kv::kMostCorrectionBytes> plane;
    operation(sheet / page_sheets, static_cast<int>(sheet % page_sheets), plane.data());
  }
}

void copy_or_release(const KvCache& cache, std::span<const std::int32_t> from, std::span<const std::int32_t> to,
                     const Queue& queue) {
  const kv::CopyOperation operation{checked(cache), std::ssize(to), from.data(), to.data()};
  if (!to.empty()) require_array("the list of pages", to.data(), 4);
  if (!queue.device.is_cuda()) {
    PageChecker checker(operation.cache);
    for (const std::int32_t page : to) checker.write(page);
    for (const std::int32_t page : from) checker.read(page);
  }
  run(operation, queue);
}

void move_overflows(const kv::OverflowOperation& operation, const Queue& queue) {
  if (operation.items == 0) return;
  require_array("the list of pages", operation.pages, 4);
  if (!queue.device.is_cuda()) {
    PageChecker checker(operation.cache);
    for (const std::int32_t page : std::span(operation.pages, operation.items)) {
      operation.restored != nullptr ? checker.write(page) : checker.read(page);
    }
  }
  run(operation, queue);
}

kv::AppendOperation checked(const KvCache& cache, const KvTokens& tokens, const Queue& queue) {
  const PagedCache pages = checked(cache);
  const kv::AppendOperation append{
      pages,
      std::ssize(tokens.slots),
      tokens.slots.data(),
      tokens.keys,
      tokens.values,
      checked_stride("key_stride", tokens.key_stride, cache.heads * pages.shape.key_channels),
      checked_stride("value_stride", tokens.value_stride, cache.heads * pages.shape.value_channels),
      tokens.lost};
  if (append.items == 0) return append;
  require_array("slots", append.slots, 8);
  require_array("keys", append.keys);
  if (!pages.shape.is_latent()) require_array("values", append.values);
  if (!queue.device.is_cuda()) {
    PageChecker checker(pages);
    for (std::int64_t item = 0; item < append.items; ++item) {
      if (!append.is_skipped(item) && !append.continues_page(item)) checker.write(append.slots[item] / kKvPageTokens);
    }
  }
  return append;
}

/// Checks the contract of `kv_append_and_attend`, which only a CPU can do.
void require_own_slots(const kv::AppendOperation& append, const kv::Attention& attention) {
  std::unordered_map<std::int64_t, int> writers;
  std::int64_t owned = 0;
  for (int index = 0; index < attention.sequences; ++index) {
    const kv::SequenceView sequence = attention.sequence(index);
    for (int query = 0; query < sequence.queries && sequence.first_query + query < append.items; ++query) {
      const std::int64_t slot = append.slots[sequence.first_query + query];
      const int position = sequence.position(query);
      if (slot < 0) continue;
      if (position < 0 || slot != std::int64_t{attention.pages_of(index)[position / kKvPageTokens]} * kKvPageTokens +
                                      position % kKvPageTokens) {
        throw Error(fmt::format("slot {} is not the place of query {} of sequence {}", slot, query, index));
      }
      writers[slot / kKvPageTokens] = index;
      ++owned;
    }
  }
  if (owned != std::count_if(append.slots, append.slots + append.items, [](std::int64_t slot) { return slot >= 0; })) {
    throw Error("a token to append belongs to no query");
  }
  for (int index = 0; index < attention.sequences && owned > 0; ++index) {
    const kv::SequenceView sequence = attention.sequence(index);
    for (int page = sequence.first_page; page < sequence.end_page; ++page) {
      const auto writer = writers.find(attention.pages_of(index)[page]);
      if (writer == writers.end() || writer->second == index) continue;
      throw Error(
          fmt::format("sequence {} reads page {}, to which sequence {} appends", index, writer->first, writer->second));
    }
  }
}

}  // namespace

std::size_t kv_page_bytes(int heads, int head_size, int value_size) {
  require_range("heads", heads, 1, kMostHeads);
  const kv::HeadShape shape = checked_shape(head_size, value_size);
  return static_cast<std::size_t>(heads) * shape.slices() * shape.slice_bytes();
}

int kv_page_sheets(int heads, int head_size) {
  require_range("heads", heads, 1, kMostHeads);
  return heads * checked_shape(head_size).sheets();
}

std::size_t kv_pool_bytes(int head_size, std::int64_t entries) {
  require_range("entries", entries, 0, kMostEntries);
  return OverflowPool::kHeaderBytes + entries * OverflowPool::entry_bytes_for(checked_shape(head_size));
}

KvPoolStatus kv_pool_status(const KvCache& cache, const Queue& queue) {
  const int entries = checked(cache).pool.entries;
  std::array<std::int64_t, 2> counts{};
  copy_bytes(cache.pool.first(sizeof(counts)), reinterpret_cast<std::byte*>(counts.data()), queue);
  synchronize(queue);
  return {entries, counts[0], counts[1]};
}

void kv_append(const KvCache& cache, const KvTokens& tokens, const Queue& queue) {
  run(checked(cache, tokens, queue), queue);
}

void kv_read_pages(const KvCache& cache, std::span<const std::int32_t> pages, Bf16* keys, Bf16* values,
                   const Queue& queue) {
  const kv::ReadOperation operation{checked(cache), std::ssize(pages), pages.data(), keys, values};
  if (operation.items == 0) return;
  require_array("the list of pages", operation.pages, 4);
  require_array("keys", keys);
  if (!operation.cache.shape.is_latent()) require_array("values", values);
  if (!queue.device.is_cuda()) {
    const PageChecker checker(operation.cache);
    for (const std::int32_t page : pages) checker.read(page);
  }
  run(operation, queue);
}

void kv_copy_pages(const KvCache& cache, std::span<const std::int32_t> from, std::span<const std::int32_t> to,
                   const Queue& queue) {
  if (from.size() != to.size()) throw Error(fmt::format("{} pages cannot be copied to {}", from.size(), to.size()));
  if (!from.empty()) require_array("from", from.data(), 4);
  copy_or_release(cache, from, to, queue);
}

void kv_release_pages(const KvCache& cache, std::span<const std::int32_t> pages, const Queue& queue) {
  copy_or_release(cache, {}, pages, queue);
}

void kv_sweep_pool(const KvCache& cache, const Queue& queue) {
  const PagedCache pages = checked(cache);
  require_supported(queue.device);
  if (!queue.device.is_cuda()) return kv::sweep_pool(pages, 0, 1);
  if constexpr (cuda::kBuilt) cuda::sweep_pool(pages, queue);
}

void kv_find_overflows(const KvCache& cache, std::span<const std::int32_t> pages, std::uint8_t* found,
                       const Queue& queue) {
  if (!pages.empty()) require_array("found", found, 1);
  move_overflows({.cache = checked(cache), .items = std::ssize(pages), .pages = pages.data(), .found = found}, queue);
}

std::size_t kv_overflow_bytes(int head_size) {
  return OverflowPool::entry_bytes_for(checked_shape(head_size)) - OverflowPool::kHeaderBytes;
}

void kv_save_overflows(const KvCache& cache, std::span<const std::int32_t> pages, const std::int32_t* places,
                       std::byte* saved, const Queue& queue) {
  require_array("places", places, 4);
  require_array("saved", saved);
  move_overflows({checked(cache), std::ssize(pages), pages.data(), nullptr, places, saved, nullptr}, queue);
}

void kv_restore_overflows(const KvCache& cache, std::span<const std::int32_t> pages, const std::int32_t* places,
                          const std::byte* saved, const Queue& queue) {
  require_array("places", places, 4);
  require_array("saved", saved);
  move_overflows({checked(cache), std::ssize(pages), pages.data(), nullptr, places, nullptr, saved}, queue);
}

std::size_t kv_attention_workspace_bytes(const KvCache& cache, const KvAttention& attention, Device device) {
  const kv::Attention sizes = checked_sizes(cache, attention);
  require_supported(device);
  if constexpr (cuda::kBuilt) {
    if (device.is_cuda()) {
      return cuda::attention_workspace_bytes(sizes, cuda::attention_schedule(sizes, gpu_properties(device)));
    }
  }
  return 0;
}

void kv_attend(const KvCache& cache, const KvAttention& attention, std::span<std::byte> workspace, const Queue& queue) {
  kv_append_and_attend(cache, {}, attention, workspace, queue);
}

void kv_append_and_attend(const KvCache& cache, const KvTokens& tokens, const KvAttention& attention,
                          std::span<std::byte> workspace, const Queue& queue) {
  const kv::AppendOperation append = checked(cache, tokens, queue);
  kv::Attention whole = checked_sizes(cache, attention);
  whole.cache = append.cache;
  if (whole.sequences == 0) return run(append, queue);
  require_array("queries", whole.queries);
  require_array("out", whole.out);
  require_array("block_table", whole.block_table, 4);
  require_array("lengths", whole.lengths, 4);
  const std::size_t needed = kv_attention_workspace_bytes(cache, attention, queue.device);
  if (workspace.size() < needed) {
    throw Error(fmt::format("attention needs a workspace of {} bytes, and has {}", needed, workspace.size()));
  }
  if (needed > 0) require_array("workspace", workspace.data());
  if (!queue.device.is_cuda()) {
    require_own_slots(append, whole);
    run(append, queue);
    return cpu::attend(whole, queue);
  }
  if constexpr (cuda::kBuilt) {
    const cuda::AttentionSchedule schedule = cuda::attention_schedule(whole, gpu_properties(queue.device));
    if (!schedule.can_append) run(append, queue);
    cuda::attend(whole, schedule.can_append ? append : kv::AppendOperation{}, schedule,
                 reinterpret_cast<float*>(workspace.data()), queue);
  }
}

}  // namespace welter
