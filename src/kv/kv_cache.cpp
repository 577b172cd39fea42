// kv_cache.hpp: checks each call, and gives its work to the device.
#include "welter/kv_cache.hpp"

#include <fmt/core.h>

#include <array>
#include <climits>
#include <unordered_set>

#include "base/gpu.hpp"
#include "base/threads.hpp"
#include "kv/cpu/attention.hpp"
#include "kv/cuda/kernels.hpp"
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

kv::PageShape checked_shape(int head_size) {
  if (head_size != 64 && head_size != 128 && head_size != 256) {
    throw Error(fmt::format("a packed KV cache takes a head size of 64, 128 or 256, not {}", head_size));
  }
  return {head_size};
}

PagedCache checked(const KvCache& cache) {
  const std::size_t page_bytes = kv_page_bytes(cache.heads, cache.head_size);
  require_range("layer", cache.layer, 0, kMostLayers);
  require_array("pages", cache.pages.data());
  require_array("pool", cache.pool.data());
  if (cache.pages.empty() || cache.pages.size() % page_bytes != 0) {
    throw Error(
        fmt::format("pages has {} bytes, which is not one or more pages of {}", cache.pages.size(), page_bytes));
  }
  require_range("the pool's size in bytes", cache.pool.size(), kv_pool_bytes(cache.head_size, 0),
                kv_pool_bytes(cache.head_size, kMostEntries));
  const kv::PageShape shape{cache.head_size};
  const int entry_bytes = OverflowPool::entry_bytes_for(shape);
  const auto entries = static_cast<int>((cache.pool.size() - OverflowPool::kHeaderBytes) / entry_bytes);
  const auto pages = static_cast<std::int64_t>(cache.pages.size() / page_bytes);
  return {cache.pages.data(), pages, cache.heads, shape, cache.layer, {cache.pool.data(), entries, entry_bytes},
          cache.hides_losses};
}

/// Checks the sizes and no pointer, and leaves the cache's memory out.
kv::AttentionJob checked_sizes(const KvCache& cache, const KvAttention& attention) {
  kv::AttentionJob job{attention, {}};
  require_range("heads", cache.heads, 1, kMostHeads);
  job.cache.heads = cache.heads;
  job.cache.shape = checked_shape(cache.head_size);
  require_range("query_heads", job.query_heads, 1, kMostHeads);
  if (job.query_heads % cache.heads != 0) {
    throw Error(fmt::format("{} query heads cannot share {} key-value heads", job.query_heads, cache.heads));
  }
  require_range("query_tokens", job.query_tokens, 1, INT_MAX / 2 / job.query_heads);
  require_range("table_pages", job.table_pages, 1, kMostTablePages);
  require_range("window", job.window, 0, INT_MAX);
  require_range("splits", job.splits, 0, kMostSplits);
  require_range("sequences", job.sequences, 0,
                INT_MAX / 2 / job.query_heads / job.query_tokens / std::max(job.splits, 1));
  if (!std::isfinite(job.scale)) throw Error("scale is not finite");
  if (!std::isfinite(job.soft_cap) || job.soft_cap < 0) throw Error("soft_cap is negative or not finite");
  job.query_stride = checked_stride("query_stride", job.query_stride, job.query_heads * cache.head_size);
  if (job.scale == 0) job.scale = 1 / std::sqrt(static_cast<float>(cache.head_size));
  return job;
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

template <class Job>
void run(const Job& job, const Queue& queue) {
  require_supported(queue.device);
  const int page_sheets = job.cache.page_sheets();
  require_range("the number of tokens or pages", job.items, 0, INT_MAX / page_sheets);
  if (job.items == 0) return;
  if (queue.device.is_cuda()) {
    if constexpr (cuda::kBuilt) cuda::run_on_sheets(job, queue);
    return;
  }
  const std::int64_t sheets = job.items * page_sheets;
#pragma omp parallel for num_threads(cpu::thread_count(queue)) if (sheets > 256)
  for (std::int64_t sheet = 0; sheet < sheets; ++sheet) {
    std::array<std::byte, kv::kMostCorrectionBytes> plane;
    job(sheet / page_sheets, static_cast<int>(sheet % page_sheets), plane.data());
  }
}

void copy_or_release(const KvCache& cache, std::span<const std::int32_t> from, std::span<const std::int32_t> to,
                     const Queue& queue) {
  const kv::CopyJob job{checked(cache), std::ssize(to), from.data(), to.data()};
  if (!to.empty()) require_array("the list of pages", to.data(), 4);
  if (!queue.device.is_cuda()) {
    PageChecker checker(job.cache);
    for (const std::int32_t page : to) checker.write(page);
    for (const std::int32_t page : from) checker.read(page);
  }
  run(job, queue);
}

}  // namespace

std::size_t kv_page_bytes(int heads, int head_size) {
  require_range("heads", heads, 1, kMostHeads);
  return static_cast<std::size_t>(heads) * checked_shape(head_size).head_bytes();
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
  const kv::AppendJob job{checked(cache),
                          std::ssize(tokens.slots),
                          tokens.slots.data(),
                          tokens.keys,
                          tokens.values,
                          checked_stride("key_stride", tokens.key_stride, cache.heads * cache.head_size),
                          checked_stride("value_stride", tokens.value_stride, cache.heads * cache.head_size),
                          tokens.lost};
  if (job.items == 0) return;
  require_array("slots", job.slots, 8);
  require_array("keys", job.keys);
  require_array("values", job.values);
  if (!queue.device.is_cuda()) {
    PageChecker checker(job.cache);
    for (std::int64_t item = 0; item < job.items; ++item) {
      if (!job.is_skipped(item) && !job.continues_page(item)) checker.write(job.slots[item] / kKvPageTokens);
    }
  }
  run(job, queue);
}

void kv_read_pages(const KvCache& cache, std::span<const std::int32_t> pages, Bf16* keys, Bf16* values,
                   const Queue& queue) {
  const kv::ReadJob job{checked(cache), std::ssize(pages), pages.data(), keys, values};
  if (job.items == 0) return;
  require_array("the list of pages", job.pages, 4);
  require_array("keys", keys);
  require_array("values", values);
  if (!queue.device.is_cuda()) {
    const PageChecker checker(job.cache);
    for (const std::int32_t page : pages) checker.read(page);
  }
  run(job, queue);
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

std::size_t kv_attention_workspace_bytes(const KvCache& cache, const KvAttention& attention, Device device) {
  const kv::AttentionJob job = checked_sizes(cache, attention);
  require_supported(device);
  if constexpr (cuda::kBuilt) {
    if (device.is_cuda()) {
      return cuda::attention_workspace_bytes(job, cuda::attention_schedule(job, gpu_properties(device)));
    }
  }
  return 0;
}

void kv_attend(const KvCache& cache, const KvAttention& attention, std::span<std::byte> workspace, const Queue& queue) {
  kv::AttentionJob job = checked_sizes(cache, attention);
  job.cache = checked(cache);
  if (job.sequences == 0) return;
  require_array("queries", job.queries);
  require_array("out", job.out);
  require_array("block_table", job.block_table, 4);
  require_array("lengths", job.lengths, 4);
  const std::size_t needed = kv_attention_workspace_bytes(cache, attention, queue.device);
  if (workspace.size() < needed) {
    throw Error(fmt::format("attention needs a workspace of {} bytes, and has {}", needed, workspace.size()));
  }
  if (needed > 0) require_array("workspace", workspace.data());
  if (!queue.device.is_cuda()) return cpu::attend(job, queue);
  if constexpr (cuda::kBuilt) {
    cuda::attend(job, cuda::attention_schedule(job, gpu_properties(queue.device)),
                 reinterpret_cast<float*>(workspace.data()), queue);
  }
}

}  // namespace welter
