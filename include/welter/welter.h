// Welter for C, and for any language that can call C. docs/reference/c-api.md is the guide.
//
// A function that returns a status has written its results only if that is WELTER_OK. No exception leaves any function.
// Objects other than passes never change once they are made, so several threads may use them at once. Every function
// that destroys an object accepts NULL.
#ifndef WELTER_WELTER_H
#define WELTER_WELTER_H

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t welter_status;
enum { WELTER_OK = 0, WELTER_FAILED = 1 };

/// Why this thread's latest failed call failed, fit to show to a user. Its next failure overwrites the text.
const char* welter_last_error(void);

/// The bits of one BF16 value.
typedef uint16_t welter_bf16;

// ---- Devices

/// This stands for the CPU, in place of a CUDA device's index.
enum { WELTER_CPU = -1 };

/// Where a call runs. Unless a function says otherwise, the arrays passed beside it are in that device's memory.
typedef struct welter_queue {
  int32_t device;
  int32_t threads;  ///< CPU threads; 0 is OpenMP's default.
  void* stream;     ///< A cudaStream_t.
} welter_queue;

/// Returns 0 in a CPU-only build, and on a machine without a driver.
int32_t welter_gpu_count(void);

/// Uninitialised memory, aligned to 256 bytes, for callers that have no allocator of their own. Destroying a GPU's
/// buffer waits for that GPU.
typedef struct welter_buffer welter_buffer;
welter_status welter_buffer_create(size_t bytes, int32_t device, welter_buffer** buffer);
void* welter_buffer_data(const welter_buffer* buffer);
void welter_buffer_destroy(welter_buffer* buffer);

/// Copies between any two of host and device memory after the queue's earlier work, and waits for the copy.
welter_status welter_copy(void* to, const void* from, size_t bytes, const welter_queue* queue);

// ---- Bundles

/// A bundle, one packed file, or safetensors files that are not packed. Opening it reads only headers.
typedef struct welter_bundle welter_bundle;
welter_status welter_bundle_open(const char* path, welter_bundle** bundle);
void welter_bundle_close(welter_bundle* bundle);

/// A tensor as it was before packing. Its pointers last as long as the bundle is open.
typedef struct welter_tensor {
  const char* name;
  const char* dtype;  ///< As safetensors spells it: "BF16", "F32" and so on.
  const uint64_t* shape;
  size_t rank;
  size_t bytes;
} welter_tensor;

size_t welter_bundle_tensor_count(const welter_bundle* bundle);
welter_status welter_bundle_tensor(const welter_bundle* bundle, size_t index, welter_tensor* tensor);

/// Decodes a tensor, such as a norm's weight or a bias, into exactly its own number of bytes. Waits for the queue.
welter_status welter_bundle_read(const welter_bundle* bundle, const char* name, void* out, size_t bytes,
                                 const welter_queue* queue);

// ---- Plans

/// The schedules that `welter tune` found fastest on one GPU.
typedef struct welter_plan welter_plan;

/// Reads the file at `path` or, for NULL, the device's plan in the user's cache. If none is cached, or if the file is
/// for another GPU, the plan is empty. A malformed file fails.
welter_status welter_plan_load(const char* path, int32_t device, welter_plan** plan);

/// Returns why the file was ignored, or NULL if it was not.
const char* welter_plan_warning(const welter_plan* plan);
void welter_plan_destroy(welter_plan* plan);

// ---- Matrices

typedef int32_t welter_layout;
enum { WELTER_DENSE = 0, WELTER_PALETTE = 1, WELTER_HUFFMAN = 2 };

typedef int32_t welter_role;
enum {
  WELTER_LINEAR = 0,     ///< y = x Wᵀ. Several tensors, such as q, k and v, give their outputs side by side.
  WELTER_SWIGLU = 1,     ///< y = silu(x Gateᵀ) * (x Upᵀ), from two tensors in that order.
  WELTER_EMBEDDING = 2,  ///< As WELTER_LINEAR, but only ever looked up.
};

/// The 2-D BF16 tensors of a bundle that make one matrix.
typedef struct welter_source {
  const char* const* names;
  size_t count;
  welter_role role;
} welter_source;

/// Chooses a layout for each source, given in the order of their use, so that the matrices take at most `budget_bytes`.
/// Just enough of them, spread evenly, get WELTER_HUFFMAN. It reads every source once. If they cannot fit, it fails and
/// names the smallest budget that would do.
welter_status welter_choose_layouts(const welter_bundle* bundle, const welter_source* sources, size_t count,
                                    size_t budget_bytes, const welter_queue* queue, welter_layout* layouts);

/// Weights in a resident layout. A matrix owns its memory, and may outlive its bundle and its plan.
typedef struct welter_matrix welter_matrix;

/// Decodes, checks and packs on the queue's device, which holds the BF16 weights too for a moment. A matrix that the
/// layout would not shrink becomes WELTER_DENSE. With NULL for `plan`, products follow the built-in rule.
/// Waits for the queue.
welter_status welter_matrix_load(const welter_bundle* bundle, const welter_source* source, welter_layout layout,
                                 const welter_plan* plan, const welter_queue* queue, welter_matrix** matrix);

typedef int32_t welter_mode;
enum {
  WELTER_FAST = 0,
  WELTER_BATCH_INVARIANT = 2,  ///< A token's output does not depend on the token count. Such products follow no plan.
};

/// `welter_matrix_load` is this with WELTER_FAST.
welter_status welter_matrix_load_in_mode(const welter_bundle* bundle, const welter_source* source, welter_layout layout,
                                         welter_mode mode, const welter_plan* plan, const welter_queue* queue,
                                         welter_matrix** matrix);
void welter_matrix_destroy(welter_matrix* matrix);

typedef struct welter_matrix_info {
  int64_t out_features;  ///< The width of y.
  int64_t in_features;
  size_t bytes;
  welter_layout layout;
} welter_matrix_info;

welter_status welter_matrix_describe(const welter_matrix* matrix, welter_matrix_info* info);

// ---- Products
//
// On a GPU these only enqueue work. They never allocate device memory or synchronise, so a CUDA graph can capture them.

/// Strides count values between tokens; 0 means contiguous.
typedef struct welter_product {
  const welter_bf16* x;  ///< tokens x in_features. Fastest when every token starts on a 16-byte boundary.
  welter_bf16* y;        ///< tokens x out_features.
  int64_t tokens;
  /// This is NULL, or out_features values. For WELTER_SWIGLU it is that many pairs of a gate value and an up value.
  const welter_bf16* bias;
  int64_t x_stride;
  int64_t y_stride;
} welter_product;

/// Gives the size of the workspace that a product needs, whether in a pass or not. It may be 0. Only the alignment of
/// the product's pointers matters, and NULL counts as aligned. More tokens may need less.
welter_status welter_workspace_bytes(const welter_matrix* matrix, const welter_product* product, size_t* bytes);

/// `workspace` is aligned to 256 bytes. Its contents do not matter, so all products of one stream can use the same one.
welter_status welter_multiply(const welter_matrix* matrix, const welter_product* product, void* workspace,
                              size_t workspace_bytes, const welter_queue* queue);

/// Row i of `out` becomes row `rows[i]` of the matrix, bit for bit. An index out of range fails on the CPU, and gives
/// a row of NaN on a GPU.
welter_status welter_gather_rows(const welter_matrix* matrix, const int64_t* rows, size_t count, welter_bf16* out,
                                 const welter_queue* queue);

// ---- Decoding ahead

/// One pass through a model, in which a side stream decodes matrices before their turn wherever their plan says so.
/// Outside a pass, those products follow the built-in rule. A CUDA graph can capture a pass from its begin to its end.
typedef struct welter_pass welter_pass;

/// Gives the size of the slots for these matrices at this token count. It is 0 if their plan decodes none of them
/// ahead.
welter_status welter_pass_slot_bytes(const welter_matrix* const* order, size_t count, int64_t tokens, size_t* bytes);

/// `order`, in host memory, lists the matrices as they are expected to be used. `slots` is aligned to 256 bytes. It,
/// the matrices and `side_stream`, a second cudaStream_t of the queue's device, outlive the pass.
welter_status welter_pass_begin(const welter_matrix* const* order, size_t count, int64_t tokens, void* slots,
                                size_t slot_bytes, const welter_queue* queue, void* side_stream, welter_pass** pass);

/// Does what `welter_multiply` does, in the pass's queue. Any matrix, order and token count gives the right result. The
/// expected ones are faster.
welter_status welter_pass_multiply(welter_pass* pass, const welter_matrix* matrix, const welter_product* product,
                                   void* workspace, size_t workspace_bytes);

/// Makes the queue wait for the side stream, so that its later work may reuse the slots, and destroys the pass.
void welter_pass_end(welter_pass* pass);

// ---- Streaming

/// Sends matrices from host memory to a device shortly before their turn, on a stream of its own. It learns their
/// order.
typedef struct welter_streamer welter_streamer;

/// As `welter_choose_layouts`, for matrices that may exceed the budget. It also sets `streamed[i]` to 1 for each matrix
/// that is to stay in host memory, and to 0 for the others. Those others and a ring of `*ring_bytes` fit the budget.
welter_status welter_choose_streamed(const welter_bundle* bundle, const welter_source* sources, size_t count,
                                     size_t budget_bytes, const welter_queue* queue, welter_layout* layouts,
                                     uint8_t* streamed, size_t* ring_bytes);

/// Allocates a ring of that size on the device. The streamer may be destroyed before its matrices.
welter_status welter_streamer_create(size_t ring_bytes, int32_t device, welter_streamer** streamer);
void welter_streamer_destroy(welter_streamer* streamer);

/// Moves a matrix into pinned host memory and frees it on the device, so no pass or graph may be using it. Waits for
/// the queue. Every function still takes the matrix and gives the same bits, but its products need a larger workspace.
/// In a CUDA graph each product copies the matrix just before it runs.
welter_status welter_matrix_stream(welter_matrix* matrix, const welter_streamer* streamer, const welter_queue* queue);

// ---- The KV cache
//
// Each type and function here is the one of the same name in kv_cache.hpp, which has the contracts.

typedef struct welter_kv_cache {
  void* pages;
  size_t pages_bytes;
  void* pool;
  size_t pool_bytes;
  int32_t heads;
  int32_t head_size;
  int32_t layer;
  int32_t hides_losses;
} welter_kv_cache;

/// Gives the sizes of that many pages of 16 tokens, and of a pool of that many entries.
welter_status welter_kv_cache_bytes(int32_t heads, int32_t head_size, int32_t pages, int64_t entries,
                                    size_t* pages_bytes, size_t* pool_bytes);

typedef struct welter_kv_pool {
  int64_t entries;
  int64_t used;
  int64_t refusals;
} welter_kv_pool;

welter_status welter_kv_pool_status(const welter_kv_cache* cache, const welter_queue* queue, welter_kv_pool* pool);

typedef struct welter_kv_tokens {
  const welter_bf16* keys;
  const welter_bf16* values;
  const int64_t* slots;
  size_t count;
  int64_t key_stride;
  int64_t value_stride;
  uint8_t* lost;
} welter_kv_tokens;

welter_status welter_kv_append(const welter_kv_cache* cache, const welter_kv_tokens* tokens, const welter_queue* queue);
welter_status welter_kv_read_pages(const welter_kv_cache* cache, const int32_t* pages, size_t count, welter_bf16* keys,
                                   welter_bf16* values, const welter_queue* queue);
welter_status welter_kv_copy_pages(const welter_kv_cache* cache, const int32_t* from, const int32_t* to, size_t count,
                                   const welter_queue* queue);
welter_status welter_kv_release_pages(const welter_kv_cache* cache, const int32_t* pages, size_t count,
                                      const welter_queue* queue);

typedef struct welter_kv_attention {
  const welter_bf16* queries;
  welter_bf16* out;
  int32_t query_heads;
  int32_t sequences;
  const int32_t* block_table;
  int32_t table_pages;
  const int32_t* lengths;
  int32_t query_tokens;
  const int32_t* query_starts;
  int64_t query_stride;
  float scale;
  int32_t window;
  float soft_cap;
  const float* sinks;
  int32_t splits;
} welter_kv_attention;

welter_status welter_kv_attention_workspace_bytes(const welter_kv_cache* cache, const welter_kv_attention* attention,
                                                  int32_t device, size_t* bytes);
welter_status welter_kv_attend(const welter_kv_cache* cache, const welter_kv_attention* attention, void* workspace,
                               size_t workspace_bytes, const welter_queue* queue);

#ifdef __cplusplus
}
#endif
#pragma GCC visibility pop

#endif
