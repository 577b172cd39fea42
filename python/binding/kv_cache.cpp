#include "welter/kv_cache.hpp"

#include <nanobind/stl/tuple.h>

#include "binding.hpp"

namespace welter::python {

using namespace nb::literals;

void bind_kv_cache(nb::module_& module) {
  module.attr("KV_PAGE_TOKENS") = kKvPageTokens;
  module.attr("KV_LATENT_SIZE") = kKvLatentSize;
  nb::list head_sizes;
  for (const auto& [keys, values] : kKvHeadSizes) head_sizes.append(nb::make_tuple(keys, values));
  module.attr("KV_HEAD_SIZES") = head_sizes;
  module.def("kv_page_bytes", &kv_page_bytes, "heads"_a, "head_size"_a, "value_size"_a = 0);
  module.def("kv_page_sheets", &kv_page_sheets, "heads"_a, "head_size"_a);
  module.def("kv_pool_bytes", &kv_pool_bytes, "head_size"_a, "entries"_a);
  module.def("kv_overflow_bytes", &kv_overflow_bytes, "head_size"_a);

  nb::class_<KvTokens>(module, "KvTokens")
      .def(
          "__init__",
          [](KvTokens* self, Address keys, Address values, Address slots, std::size_t count, std::int64_t key_stride,
             std::int64_t value_stride) {
            new (self) KvTokens{pointer_at<Bf16>(keys), pointer_at<Bf16>(values), span_at<std::int64_t>(slots, count),
                                key_stride, value_stride};
          },
          "keys"_a, "values"_a, "slots"_a, "count"_a, "key_stride"_a = 0, "value_stride"_a = 0);

  nb::class_<KvAttention>(module, "KvAttention")
      .def(
          "__init__",
          [](KvAttention* self, Address queries, Address out, int query_heads, int sequences, Address block_table,
             int table_pages, Address lengths, int query_tokens, float scale, int window, int splits,
             Address query_starts, std::int64_t query_stride, float soft_cap, Address sinks) {
            new (self) KvAttention{.queries = pointer_at<Bf16>(queries),
                                   .out = pointer_at<Bf16>(out),
                                   .query_heads = query_heads,
                                   .sequences = sequences,
                                   .block_table = pointer_at<std::int32_t>(block_table),
                                   .table_pages = table_pages,
                                   .lengths = pointer_at<std::int32_t>(lengths),
                                   .query_tokens = query_tokens,
                                   .query_starts = pointer_at<std::int32_t>(query_starts),
                                   .query_stride = query_stride,
                                   .scale = scale,
                                   .window = window,
                                   .soft_cap = soft_cap,
                                   .sinks = pointer_at<float>(sinks),
                                   .splits = splits};
          },
          "queries"_a, "out"_a, "query_heads"_a, "sequences"_a, "block_table"_a, "table_pages"_a, "lengths"_a,
          "query_tokens"_a, "scale"_a, "window"_a, "splits"_a = 0, "query_starts"_a = 0, "query_stride"_a = 0,
          "soft_cap"_a = 0.0F, "sinks"_a = 0);

  nb::class_<KvCache>(module, "KvCache")
      .def(
          "__init__",
          [](KvCache* self, Address pages, std::size_t pages_bytes, Address pool, std::size_t pool_bytes, int heads,
             int head_size, int layer, bool hides_losses, int value_size, Address spill, std::size_t spill_bytes,
             Address spill_counts) {
            new (self) KvCache{span_at(pages, pages_bytes),
                               span_at(pool, pool_bytes),
                               heads,
                               head_size,
                               layer,
                               hides_losses,
                               value_size,
                               span_at(spill, spill_bytes),
                               pointer_at<KvSpillCounts>(spill_counts)};
          },
          "pages"_a, "pages_bytes"_a, "pool"_a, "pool_bytes"_a, "heads"_a, "head_size"_a, "layer"_a = 0,
          "hides_losses"_a = false, "value_size"_a = 0, "spill"_a = 0, "spill_bytes"_a = 0, "spill_counts"_a = 0)
      .def(
          "pool_status",
          [](const KvCache& cache, const Queue& queue) {
            const auto [entries, used, refusals] = kv_pool_status(cache, queue);
            return std::tuple{entries, used, refusals};
          },
          "queue"_a, WithoutGil())
      .def("append", &kv_append, "tokens"_a, "queue"_a, WithoutGil())
      .def(
          "read_pages",
          [](const KvCache& cache, Address pages, std::size_t count, Address keys, Address values, const Queue& queue) {
            kv_read_pages(cache, span_at<std::int32_t>(pages, count), pointer_at<Bf16>(keys), pointer_at<Bf16>(values),
                          queue);
          },
          "pages"_a, "count"_a, "keys"_a, "values"_a, "queue"_a, WithoutGil())
      .def(
          "copy_pages",
          [](const KvCache& cache, Address from, Address to, std::size_t count, const Queue& queue) {
            kv_copy_pages(cache, span_at<std::int32_t>(from, count), span_at<std::int32_t>(to, count), queue);
          },
          "sources"_a, "targets"_a, "count"_a, "queue"_a, WithoutGil())
      .def(
          "find_overflows",
          [](const KvCache& cache, Address pages, std::size_t count, Address found, const Queue& queue) {
            kv_find_overflows(cache, span_at<std::int32_t>(pages, count), pointer_at<std::uint8_t>(found), queue);
          },
          "pages"_a, "count"_a, "found"_a, "queue"_a, WithoutGil())
      .def(
          "save_overflows",
          [](const KvCache& cache, Address pages, std::size_t count, Address places, Address saved,
             const Queue& queue) {
            kv_save_overflows(cache, span_at<std::int32_t>(pages, count), pointer_at<std::int32_t>(places),
                              pointer_at<std::byte>(saved), queue);
          },
          "pages"_a, "count"_a, "places"_a, "saved"_a, "queue"_a, WithoutGil())
      .def(
          "restore_overflows",
          [](const KvCache& cache, Address pages, std::size_t count, Address places, Address saved,
             const Queue& queue) {
            kv_restore_overflows(cache, span_at<std::int32_t>(pages, count), pointer_at<std::int32_t>(places),
                                 pointer_at<std::byte>(saved), queue);
          },
          "pages"_a, "count"_a, "places"_a, "saved"_a, "queue"_a, WithoutGil())
      .def("sweep_pool", &kv_sweep_pool, "queue"_a, WithoutGil())
      .def(
          "workspace_bytes",
          [](const KvCache& cache, const KvAttention& attention, int cuda_index) {
            return kv_attention_workspace_bytes(cache, attention, Device{cuda_index});
          },
          "attention"_a, "cuda_index"_a)
      .def(
          "attend",
          [](const KvCache& cache, const KvAttention& attention, Address workspace, std::size_t workspace_bytes,
             const Queue& queue, const KvTokens* appended) {
            kv_append_and_attend(cache, appended != nullptr ? *appended : KvTokens{}, attention,
                                 span_at(workspace, workspace_bytes), queue);
          },
          "attention"_a, "workspace"_a, "workspace_bytes"_a, "queue"_a, "appended"_a.none() = nb::none(), WithoutGil());
}

}  // namespace welter::python
