// welter.h: checks what C's types cannot, calls the C++ API, and turns exceptions into statuses.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "base/text.hpp"
#include "load/budget.hpp"
#include "load/merge.hpp"
#include "load/streamed_linear.hpp"
#include "welter/kv_cache.hpp"
#include "welter/linear.hpp"
#include "welter/welter.h"

using namespace welter;

static_assert(Layout{WELTER_DENSE} == Layout::dense && Layout{WELTER_PALETTE} == Layout::palette &&
              Layout{WELTER_HUFFMAN} == Layout::huffman);
static_assert(Mode{WELTER_FAST} == Mode::fast && Mode{WELTER_BATCH_INVARIANT} == Mode::batch_invariant);

struct welter_buffer {
  Buffer memory;
};

struct welter_bundle {
  TensorReader reader;
};

struct welter_plan {
  std::shared_ptr<const Scheduler> scheduler;
  std::string warning;
};

struct welter_matrix {
  Linear linear;
  std::unique_ptr<const StreamedLinear> streamed{};  // If there is one, `linear` refers to its bytes.
};

struct welter_streamer {
  std::shared_ptr<Streamer> streamer;
};

struct welter_pass {
  Pass pass;
  Queue queue;
};

namespace {

// Of a fixed size, so that reporting a failure cannot itself fail.
thread_local std::array<char, 4096> last_error{};

template <class Action>
welter_status guarded(const Action& action) noexcept {
  const auto fail = [](const char* message) {
    std::snprintf(last_error.data(), last_error.size(), "%s", message);
    return WELTER_FAILED;
  };
  try {
    action();
    return WELTER_OK;
  } catch (const std::bad_alloc&) {
    return fail("out of host memory");
  } catch (const std::exception& error) {
    return fail(error.what());
  } catch (...) {
    return fail("an unknown exception");
  }
}

template <class T>
T* required(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw Error(fmt::format("{} is NULL", name));
  return pointer;
}
#define REQUIRED(pointer) required(pointer, #pointer)

Device device_of(std::int32_t index) {
  const Device device{index};
  if (index != WELTER_CPU) gpu_properties(device);  // Throws if there is no such GPU.
  return device;
}

Queue queue_of(const welter_queue* queue) {
  if (REQUIRED(queue)->threads < 0) throw Error(fmt::format("a queue cannot have {} threads", queue->threads));
  return {device_of(queue->device), queue->stream, queue->threads};
}

/// An array that the caller says is there. No count may make its size in bytes wrap around.
template <class T>
// NOLINTNEXTLINE(bugprone-sizeof-expression): some arrays hold pointers.
std::span<T> array_of(T* values, size_t count, std::string_view name, size_t bytes_each = sizeof(T)) {
  if (count > PTRDIFF_MAX / bytes_each) throw Error(fmt::format("{} cannot have {} elements", name, count));
  return {count > 0 ? required(values, name) : values, count};
}

std::span<std::byte> bytes_of(void* memory, size_t bytes, std::string_view name) {
  return array_of(static_cast<std::byte*>(memory), bytes, name);
}

KvCache cache_of(const welter_kv_cache* cache) {
  const auto& [pages, pages_bytes, pool, pool_bytes, heads, head_size, layer, hides_losses] = *REQUIRED(cache);
  return {bytes_of(pages, pages_bytes, "pages"),
          bytes_of(pool, pool_bytes, "pool"),
          heads,
          head_size,
          layer,
          hides_losses != 0};
}

KvAttention attention_of(const welter_kv_attention* attention) {
  const welter_kv_attention& given = *REQUIRED(attention);
  return {given.queries,     given.out,     given.query_heads,  given.sequences,    given.block_table,
          given.table_pages, given.lengths, given.query_tokens, given.query_starts, given.query_stride,
          given.scale,       given.window,  given.soft_cap,     given.sinks,        given.splits};
}

Product product_of(const welter_product* product) {
  const auto& [x, y, tokens, bias, x_stride, y_stride] = *REQUIRED(product);
  return {x, y, tokens, bias, x_stride, y_stride};
}

Product runnable(const welter_product* product) {
  if (REQUIRED(product)->tokens > 0) {
    REQUIRED(product->x);
    REQUIRED(product->y);
  }
  return product_of(product);
}

std::vector<const Linear*> layers_of(const welter_matrix* const* order, size_t count) {
  std::vector<const Linear*> layers;
  for (const welter_matrix* matrix : array_of(order, count, "order")) {
    if (!REQUIRED(matrix)->streamed) layers.push_back(&matrix->linear);
  }
  return layers;
}

std::vector<std::size_t> tensors_of(const welter_bundle* bundle, const welter_source* source) {
  const auto& [names, count, role] = *REQUIRED(source);
  if (role < WELTER_LINEAR || role > WELTER_EMBEDDING) throw Error(fmt::format("{} is not a welter_role", role));
  if (count == 0) throw Error("a source must name a tensor");
  if (role == WELTER_SWIGLU && count != 2) throw Error(fmt::format("WELTER_SWIGLU takes 2 tensors, not {}", count));
  std::vector<std::size_t> tensors;
  for (const char* name : array_of(names, count, "names")) {
    tensors.push_back(REQUIRED(bundle)->reader.find(REQUIRED(name)));
    if (const std::size_t rank = bundle->reader.tensors()[tensors.back()].type.shape.size(); rank > 2) {
      throw Error(fmt::format("{:?} has {} dimensions, and a matrix must be 2-D", std::string_view(name), rank));
    }
  }
  return tensors;
}

std::vector<MatrixSizes> sizes_of(const welter_bundle* bundle, const welter_source* sources, size_t count,
                                  const Queue& queue) {
  std::vector<MatrixSizes> sizes;
  for (const welter_source& source : array_of(sources, count, "sources")) {
    const std::vector<std::size_t> tensors = tensors_of(bundle, &source);
    const DenseMatrix weights = read_merged(bundle->reader, tensors, source.role == WELTER_SWIGLU, queue);
    const auto bytes_in = [&](Layout layout) { return resident_bytes(weights.view, layout, Unpacked::dense, queue); };
    sizes.push_back({bytes_in(Layout::palette), bytes_in(Layout::huffman), source.role != WELTER_EMBEDDING});
  }
  return sizes;
}

std::int64_t budget_of(size_t bytes) { return static_cast<std::int64_t>(std::min<size_t>(bytes, INT64_MAX / 2)); }

void write_layouts(std::span<const MatrixSizes> sizes, std::int64_t budget_bytes, welter_layout* layouts) {
  std::ranges::transform(choose_layouts(sizes, 0, budget_bytes), layouts,
                         [](Layout layout) { return static_cast<welter_layout>(layout); });
}

void multiply_alone(const welter_matrix& matrix, const Product& product, std::span<std::byte> workspace,
                    const Queue& queue) {
  if (matrix.streamed) return matrix.streamed->multiply(product, workspace, queue);
  matrix.linear.multiply(product, workspace, queue);
}

}  // namespace

const char* welter_last_error() { return last_error.data(); }

int32_t welter_gpu_count() { return gpu_count(); }

welter_status welter_buffer_create(size_t bytes, int32_t device, welter_buffer** buffer) {
  return guarded([&] {
    REQUIRED(buffer);
    *buffer = new welter_buffer{Buffer(bytes, device_of(device))};
  });
}

void* welter_buffer_data(const welter_buffer* buffer) { return buffer != nullptr ? buffer->memory.data() : nullptr; }

void welter_buffer_destroy(welter_buffer* buffer) { delete buffer; }

welter_status welter_copy(void* to, const void* from, size_t bytes, const welter_queue* queue) {
  return guarded([&] {
    const Queue checked = queue_of(queue);
    const std::span source = array_of(static_cast<const std::byte*>(from), bytes, "from");
    if (bytes > 0) copy_bytes(source, bytes_of(to, bytes, "to").data(), checked);
    synchronize(checked);
  });
}

welter_status welter_bundle_open(const char* path, welter_bundle** bundle) {
  return guarded([&] {
    REQUIRED(bundle);
    *bundle = new welter_bundle{TensorReader(REQUIRED(path))};
  });
}

void welter_bundle_close(welter_bundle* bundle) { delete bundle; }

size_t welter_bundle_tensor_count(const welter_bundle* bundle) {
  return bundle != nullptr ? bundle->reader.tensors().size() : 0;
}

welter_status welter_bundle_tensor(const welter_bundle* bundle, size_t index, welter_tensor* tensor) {
  return guarded([&] {
    const std::vector<TensorEntry>& all = REQUIRED(bundle)->reader.tensors();
    if (index >= all.size()) throw Error(fmt::format("there is no tensor {}: there are {}", index, all.size()));
    const TensorType& type = all[index].type;
    *REQUIRED(tensor) = {all[index].name.c_str(), type.dtype.c_str(), type.shape.data(), type.shape.size(),
                         type.bytes()};
  });
}

welter_status welter_bundle_read(const welter_bundle* bundle, const char* name, void* out, size_t bytes,
                                 const welter_queue* queue) {
  return guarded([&] {
    const TensorReader& reader = REQUIRED(bundle)->reader;
    reader.read(reader.find(REQUIRED(name)), bytes_of(out, bytes, "out"), queue_of(queue));
  });
}

welter_status welter_plan_load(const char* path, int32_t device, welter_plan** plan) {
  return guarded([&] {
    REQUIRED(plan);
    const Device place = device_of(device);
    Plan loaded;
    std::string warning;
    if (place.is_cuda()) {
      const auto file = path != nullptr ? std::optional<std::filesystem::path>(path) : std::nullopt;
      loaded = load_plan(gpu_properties(place), file, [&](const std::string& message) { warning = message; });
    } else if (path != nullptr) {
      read_plan(path);
      warning = fmt::format("ignoring the plan {}: only a GPU follows one", printable(path));
    }
    *plan = new welter_plan{std::make_shared<Scheduler>(place, std::move(loaded)), warning};
  });
}

const char* welter_plan_warning(const welter_plan* plan) {
  return plan == nullptr || plan->warning.empty() ? nullptr : plan->warning.c_str();
}

void welter_plan_destroy(welter_plan* plan) { delete plan; }

welter_status welter_choose_layouts(const welter_bundle* bundle, const welter_source* sources, size_t count,
                                    size_t budget_bytes, const welter_queue* queue, welter_layout* layouts) {
  return guarded([&] {
    if (count == 0) return;
    REQUIRED(layouts);
    write_layouts(sizes_of(bundle, sources, count, queue_of(queue)), budget_of(budget_bytes), layouts);
  });
}

welter_status welter_choose_streamed(const welter_bundle* bundle, const welter_source* sources, size_t count,
                                     size_t budget_bytes, const welter_queue* queue, welter_layout* layouts,
                                     uint8_t* streamed, size_t* ring_bytes) {
  return guarded([&] {
    REQUIRED(ring_bytes);
    array_of(layouts, count, "layouts");
    array_of(streamed, count, "streamed");
    const std::vector<MatrixSizes> sizes = sizes_of(bundle, sources, count, queue_of(queue));
    const Offloading chosen = choose_streamed(sizes, 0, budget_of(budget_bytes));
    std::int64_t least_bytes = 0;
    for (const MatrixSizes& matrix : sizes) least_bytes += std::min(matrix.palette_bytes, matrix.huffman_bytes);
    write_layouts(sizes, std::max(budget_of(budget_bytes), least_bytes), layouts);
    std::ranges::copy(chosen.is_streamed, streamed);
    *ring_bytes = chosen.ring_bytes;
  });
}

welter_status welter_streamer_create(size_t ring_bytes, int32_t device, welter_streamer** streamer) {
  return guarded([&] {
    REQUIRED(streamer);
    struct WithRing {
      WithRing(size_t bytes, Device place) : ring(bytes, place), streamer(ring.span(), place) {}
      Buffer ring;
      Streamer streamer;
    };
    const auto both = std::make_shared<WithRing>(ring_bytes, device_of(device));
    *streamer = new welter_streamer{{both, &both->streamer}};
  });
}

void welter_streamer_destroy(welter_streamer* streamer) { delete streamer; }

welter_status welter_matrix_stream(welter_matrix* matrix, const welter_streamer* streamer, const welter_queue* queue) {
  return guarded([&] {
    REQUIRED(matrix);
    matrix->streamed = std::make_unique<StreamedLinear>(matrix->linear, REQUIRED(streamer)->streamer, queue_of(queue));
    matrix->linear = matrix->streamed->linear();
  });
}

welter_status welter_matrix_load(const welter_bundle* bundle, const welter_source* source, welter_layout layout,
                                 const welter_plan* plan, const welter_queue* queue, welter_matrix** matrix) {
  return welter_matrix_load_in_mode(bundle, source, layout, WELTER_FAST, plan, queue, matrix);
}

welter_status welter_matrix_load_in_mode(const welter_bundle* bundle, const welter_source* source, welter_layout layout,
                                         welter_mode mode, const welter_plan* plan, const welter_queue* queue,
                                         welter_matrix** matrix) {
  return guarded([&] {
    REQUIRED(matrix);
    if (layout < WELTER_DENSE || layout > WELTER_HUFFMAN) throw Error(fmt::format("{} is not a welter_layout", layout));
    if (mode != WELTER_FAST && mode != WELTER_BATCH_INVARIANT)
      throw Error(fmt::format("{} is not a welter_mode", mode));
    const Queue checked = queue_of(queue);
    const std::vector<std::size_t> tensors = tensors_of(bundle, source);
    const LinearOptions options{.epilogue = source->role == WELTER_SWIGLU ? Epilogue::swiglu : Epilogue::none,
                                .mode = Mode{mode},
                                .scheduler = plan != nullptr ? plan->scheduler : nullptr};
    *matrix = new welter_matrix{{bundle->reader, tensors, Layout{layout}, checked, options}};
  });
}

void welter_matrix_destroy(welter_matrix* matrix) { delete matrix; }

welter_status welter_matrix_describe(const welter_matrix* matrix, welter_matrix_info* info) {
  return guarded([&] {
    const MatrixInfo& packed = REQUIRED(matrix)->linear.info();
    *REQUIRED(info) = {matrix->linear.out_features(), packed.in_features, static_cast<size_t>(packed.packed_bytes),
                       static_cast<welter_layout>(packed.layout)};
  });
}

welter_status welter_workspace_bytes(const welter_matrix* matrix, const welter_product* product, size_t* bytes) {
  return guarded([&] {
    const Product checked = product_of(product);
    const Linear& linear = REQUIRED(matrix)->linear;
    *REQUIRED(bytes) = matrix->streamed
                           ? matrix->streamed->workspace_bytes(checked)
                           : std::max(linear.workspace_bytes(checked), linear.workspace_bytes_ahead(checked));
  });
}

welter_status welter_multiply(const welter_matrix* matrix, const welter_product* product, void* workspace,
                              size_t workspace_bytes, const welter_queue* queue) {
  return guarded([&] {
    multiply_alone(*REQUIRED(matrix), runnable(product), bytes_of(workspace, workspace_bytes, "workspace"),
                   queue_of(queue));
  });
}

welter_status welter_gather_rows(const welter_matrix* matrix, const int64_t* rows, size_t count, welter_bf16* out,
                                 const welter_queue* queue) {
  return guarded([&] {
    const Linear& linear = REQUIRED(matrix)->linear;
    if (linear.options().epilogue == Epilogue::swiglu) throw Error("a WELTER_SWIGLU matrix has no rows to look up");
    const std::span indices = array_of(rows, count, "rows");
    linear.gather_rows(indices, array_of(out, count, "out", linear.info().in_features * sizeof(Bf16)).data(),
                       queue_of(queue));
  });
}

welter_status welter_pass_slot_bytes(const welter_matrix* const* order, size_t count, int64_t tokens, size_t* bytes) {
  return guarded([&] { *REQUIRED(bytes) = Pass::slot_bytes(layers_of(order, count), tokens); });
}

welter_status welter_pass_begin(const welter_matrix* const* order, size_t count, int64_t tokens, void* slots,
                                size_t slot_bytes, const welter_queue* queue, void* side_stream, welter_pass** pass) {
  return guarded([&] {
    REQUIRED(pass);
    const std::span memory = bytes_of(slots, slot_bytes, "slots");
    *pass = new welter_pass{{layers_of(order, count), tokens, memory, queue_of(queue), side_stream}, queue_of(queue)};
  });
}

welter_status welter_pass_multiply(welter_pass* pass, const welter_matrix* matrix, const welter_product* product,
                                   void* workspace, size_t workspace_bytes) {
  return guarded([&] {
    REQUIRED(pass);
    const std::span memory = bytes_of(workspace, workspace_bytes, "workspace");
    if (REQUIRED(matrix)->streamed) return multiply_alone(*matrix, runnable(product), memory, pass->queue);
    pass->pass.multiply(matrix->linear, runnable(product), memory);
  });
}

void welter_pass_end(welter_pass* pass) { delete pass; }

welter_status welter_kv_cache_bytes(int32_t heads, int32_t head_size, int32_t pages, int64_t entries,
                                    size_t* pages_bytes, size_t* pool_bytes) {
  return guarded([&] {
    if (pages < 1) throw Error(fmt::format("a cache cannot have {} pages", pages));
    const std::pair sizes{pages * kv_page_bytes(heads, head_size), kv_pool_bytes(head_size, entries)};
    std::tie(*REQUIRED(pages_bytes), *REQUIRED(pool_bytes)) = sizes;
  });
}

welter_status welter_kv_pool_status(const welter_kv_cache* cache, const welter_queue* queue, welter_kv_pool* pool) {
  return guarded([&] {
    const auto [entries, used, refusals] = kv_pool_status(cache_of(cache), queue_of(queue));
    *REQUIRED(pool) = {entries, used, refusals};
  });
}

welter_status welter_kv_append(const welter_kv_cache* cache, const welter_kv_tokens* tokens,
                               const welter_queue* queue) {
  return guarded([&] {
    const auto& [keys, values, slots, count, key_stride, value_stride, lost] = *REQUIRED(tokens);
    kv_append(cache_of(cache), {keys, values, array_of(slots, count, "slots"), key_stride, value_stride, lost},
              queue_of(queue));
  });
}

welter_status welter_kv_read_pages(const welter_kv_cache* cache, const int32_t* pages, size_t count, welter_bf16* keys,
                                   welter_bf16* values, const welter_queue* queue) {
  return guarded(
      [&] { kv_read_pages(cache_of(cache), array_of(pages, count, "pages"), keys, values, queue_of(queue)); });
}

welter_status welter_kv_copy_pages(const welter_kv_cache* cache, const int32_t* from, const int32_t* to, size_t count,
                                   const welter_queue* queue) {
  return guarded([&] {
    kv_copy_pages(cache_of(cache), array_of(from, count, "from"), array_of(to, count, "to"), queue_of(queue));
  });
}

welter_status welter_kv_release_pages(const welter_kv_cache* cache, const int32_t* pages, size_t count,
                                      const welter_queue* queue) {
  return guarded([&] { kv_release_pages(cache_of(cache), array_of(pages, count, "pages"), queue_of(queue)); });
}

welter_status welter_kv_attention_workspace_bytes(const welter_kv_cache* cache, const welter_kv_attention* attention,
                                                  int32_t device, size_t* bytes) {
  return guarded([&] {
    *REQUIRED(bytes) = kv_attention_workspace_bytes(cache_of(cache), attention_of(attention), device_of(device));
  });
}

welter_status welter_kv_attend(const welter_kv_cache* cache, const welter_kv_attention* attention, void* workspace,
                               size_t workspace_bytes, const welter_queue* queue) {
  return guarded([&] {
    kv_attend(cache_of(cache), attention_of(attention), bytes_of(workspace, workspace_bytes, "workspace"),
              queue_of(queue));
  });
}
