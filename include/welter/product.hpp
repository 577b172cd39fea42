// Multiplying by a packed matrix.
//
// Products accumulate in FP32 and give the same bits for the same schedule every time. On a GPU they never allocate,
// synchronise or leave the stream's order, so they can be captured in a CUDA graph.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "welter/matrix.hpp"

#pragma GCC visibility push(default)
namespace welter {

enum class Epilogue : std::int32_t {
  none,
  /// Rows 2i and 2i + 1 are a gate and an up projection; output i is silu(gate) * up, so y is half as wide.
  swiglu
};

/// y = x Wᵀ + bias. Strides count elements between tokens; 0 means contiguous.
struct Product {
  const Bf16* x = nullptr;  ///< tokens x in_features. Fastest when every token starts on a 16-byte boundary.
  Bf16* y = nullptr;        ///< tokens x out_features.
  std::int64_t tokens = 0;
  const Bf16* bias = nullptr;  ///< out_features values, or null.
  std::int64_t x_stride = 0;
  std::int64_t y_stride = 0;
  Epilogue epilogue = Epilogue::none;
};

enum class Pipeline : std::int32_t {
  direct,            ///< One fused kernel, straight from the resident layout.
  full_decode,       ///< Decode to BF16 in the workspace, then cuBLAS.
  exponent_decode,   ///< From `huffman`: decode the exponent bytes to the workspace, then a fused kernel.
  palette_transcode  ///< From `huffman`: transcode to 4-bit codes in the workspace, then a fused kernel.
};

/// "full-decode", "direct-palette" and so on.
std::string pipeline_name(Pipeline pipeline, Layout layout);
Pipeline parse_pipeline(std::string_view name);

enum class Kernel : std::int32_t {
  wgmma,  ///< Hopper only.
  mma     ///< Any GPU from sm_80 on.
};

std::string_view kernel_name(Kernel kernel);
Kernel parse_kernel(std::string_view name);

/// As `Schedule::split`: persistent blocks take equal shares of the work, cutting in_features wherever two meet.
inline constexpr std::int32_t kStreamK = 0;

/// How one product runs. The CPU ignores all of it. `full_decode` ignores the fused kernel's fields.
struct Schedule {
  Pipeline pipeline = Pipeline::direct;
  Kernel kernel = Kernel::wgmma;
  std::int32_t tile_tokens = 0;        ///< Tokens that one block multiplies at once.
  std::int32_t tile_rows = 0;          ///< Weight rows that one block multiplies at once.
  std::int32_t split = 1;              ///< Parts that in_features is cut into. With 1, sums run in plain order.
  std::int32_t stages = 0;             ///< Depth of the ring of weights in shared memory, in tiles of 128 columns.
  std::int32_t activation_stages = 0;  ///< Depth of `wgmma`'s ring of activations, in steps of 64 columns.
  bool multicast = false;   ///< Pairs of `wgmma` blocks share each load of activations. Not with a split above 1.
  std::int32_t blocks = 0;  ///< If not 0, this many persistent `wgmma` blocks do the work. Not with a split above 1.
  /// Programmatic dependent launch: load weights while the stream's previous kernel still runs. That kernel must not
  /// be the one that writes the packed matrix.
  bool pdl = false;

  bool operator==(const Schedule&) const = default;
};

/// One short line, for logs and tables.
std::string describe(const Schedule& schedule, Layout layout);

/// The most scratch that the built-in rule takes, and that tuning lets slots and other scratch take together. A
/// kernel's workspace adds up to 32 MiB.
inline constexpr std::size_t kMostScratchBytes = std::size_t{480} << 20;

/// The built-in rule: a good schedule without tuning. A pure function of its arguments, with `pdl` off.
Schedule default_schedule(const MatrixInfo& matrix, std::int64_t tokens, Device device);

/// The rule's best among the direct schedules that add up in_features in this many consecutive parts, if there are any.
/// They all give a token the same output, however many others share the product. With `pdl` off.
std::optional<Schedule> schedule_in_parts(const MatrixInfo& matrix, std::int64_t tokens, int parts, Device device);

/// The schedules worth timing, of every pipeline and kernel that applies, with `pdl` off. The first is the default.
std::vector<Schedule> candidate_schedules(const MatrixInfo& matrix, std::int64_t tokens, Device device);

/// The workspace that `multiply` needs. Only the product's sizes, strides and alignment matter.
std::size_t workspace_bytes(const MatrixInfo& matrix, const Product& product, const Schedule& schedule, Device device);

/// `workspace` is aligned to 256 bytes; its contents do not matter. Throws on a schedule that does not apply.
void multiply(const PackedView& matrix, const Product& product, const Schedule& schedule,
              std::span<std::byte> workspace, const Queue& queue);

/// A pipeline's step before the product, alone, so that it can run ahead on another stream. It fills `scratch`, of
/// `scratch_bytes`, using at most `multiprocessors` SMs (0 for all). `direct` has no such step and needs no scratch.
std::size_t scratch_bytes(const MatrixInfo& matrix, Pipeline pipeline);
void prepare(const PackedView& matrix, Pipeline pipeline, std::span<std::byte> scratch, const Queue& queue,
             int multiprocessors = 0);

/// The rest of `multiply`, after `prepare`. Its workspace may be smaller by `scratch_bytes`.
void multiply_prepared(const PackedView& matrix, std::span<const std::byte> scratch, const Product& product,
                       const Schedule& schedule, std::span<std::byte> workspace, const Queue& queue);

/// A mixture of experts in one launch that reads only the experts with tokens. `experts` stacks `token_ends.size()`
/// matrices of equal height, and the bias likewise. Tokens are sorted by expert: those from `token_ends[e - 1]` up to
/// `token_ends[e]` meet expert e, and y is one expert's height wide. Tokens past the last end are left unwritten.
/// `token_ends` is on the queue's device. On a GPU every token of x must start on a 16-byte boundary.
void multiply_grouped(const PackedView& experts, std::span<const std::int32_t> token_ends, const Product& product,
                      const Queue& queue);

/// Which tokens meet which expert. `sort_choices` makes both arrays.
struct Routing {
  std::span<const std::int32_t> token_ends;
  /// If given, x holds `source_tokens` tokens in any order, and this names one for each token of y. The CPU refuses an
  /// index outside x, and a GPU takes the last token for it.
  const std::int32_t* sources = nullptr;
  std::int64_t source_tokens = 0;
  /// An earlier product on this stream has used `token_ends` since they, or these experts, were last written. The
  /// weights then load while the previous kernel still runs.
  bool is_settled = false;
};

/// `multiply_grouped`, which can also gather its tokens as it loads them.
void multiply_routed(const PackedView& experts, const Routing& routing, const Product& product, const Queue& queue);

}  // namespace welter
#pragma GCC visibility pop
