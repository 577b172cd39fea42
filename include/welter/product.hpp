// The description of a product with a packed matrix, and of the ways to run it. `Linear` runs it.
//
// Products accumulate in FP32 and give the same bits for the same schedule every time. On a GPU they never allocate,
// synchronise or leave the stream's order, so they can be captured in a CUDA graph.
#pragma once

#include <cstdint>
#include <span>

#include "welter/matrix.hpp"

#pragma GCC visibility push(default)
namespace welter {

enum class Epilogue : std::int32_t {
  none,
  /// Rows 2i and 2i + 1 are a gate and an up projection; output i is silu(gate) * up, so y is half as wide.
  swiglu,
  /// The same, rounded as by the GPU kernels of PyTorch and vLLM: an accurate silu(gate) in BF16, times up.
  swiglu_eager,
  /// The same, rounded as by the GPU kernel that `torch.compile` generates: silu(gate) stays in FP32.
  swiglu_compiled
};

/// Whether it is any kind of SwiGLU.
constexpr bool is_gated(Epilogue epilogue) { return epilogue != Epilogue::none; }

/// y = x Wᵀ + bias. Strides count elements between tokens; 0 means contiguous.
struct Product {
  /// This is tokens x in_features. It is fastest if every token starts on a 16-byte boundary.
  const Bf16* x = nullptr;
  Bf16* y = nullptr;  ///< This is tokens x out_features.
  std::int64_t tokens = 0;
  const Bf16* bias = nullptr;  ///< This has out_features values, or is null.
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

enum class Kernel : std::int32_t {
  wgmma,  ///< Hopper only.
  mma     ///< Any GPU from sm_80 on.
};

/// The value of `Schedule::split` for Stream-K, in which persistent blocks take equal ranges of the work, and cut
/// in_features wherever two ranges meet.
inline constexpr std::int32_t kStreamK = 0;

/// How one product runs. The CPU ignores all of it. `full_decode` ignores the fused kernel's fields.
struct Schedule {
  Pipeline pipeline = Pipeline::direct;
  Kernel kernel = Kernel::wgmma;
  std::int32_t tile_tokens = 0;        ///< The tokens that one block multiplies at once.
  std::int32_t tile_rows = 0;          ///< The rows of weights that one block multiplies at once.
  std::int32_t split = 1;              ///< The parts that in_features is cut into. With 1, sums run in plain order.
  std::int32_t stages = 0;             ///< The depth of the ring of weights, in tiles of 128 columns.
  std::int32_t activation_stages = 0;  ///< The depth of `wgmma`'s ring of activations, in steps of 64 columns.
  /// If set, one load of activations serves a pair of `wgmma` blocks. It rules out a split above 1.
  bool multicast = false;
  /// If not 0, this many persistent blocks do the work. It rules out a split above 1.
  std::int32_t blocks = 0;
  /// Programmatic dependent launch: load weights while the stream's previous kernel still runs. That kernel must not
  /// be the one that writes the packed matrix.
  bool pdl = false;
  /// If set, `wgmma` adds the parts of a split through the workspace, as `mma` always does, and not within a cluster.
  /// The bits are the same. Plans do not store it, since Stream-K does as well where the order is free.
  bool adds_in_workspace = false;

  bool operator==(const Schedule&) const = default;
};

/// Which tokens go to which expert. Tokens are sorted by expert: those from `token_ends[e - 1]` up to `token_ends[e]`
/// go to expert e. Both arrays are on the queue's device, and `sort_choices` makes them.
struct Routing {
  std::span<const std::int32_t> token_ends;
  /// If given, x holds `source_tokens` tokens in any order, and this names one for each token of y. The CPU refuses an
  /// index outside x, and a GPU takes the last token for it.
  const std::int32_t* sources = nullptr;
  std::int64_t source_tokens = 0;
  /// Set this if an earlier product on this stream has used `token_ends` since they, or these experts, were last
  /// written. The weights then load while the previous kernel still runs.
  bool is_settled = false;
  /// If set, in_features is never cut into parts, so each sum runs in plain order. That is slower for few tokens.
  bool is_unsplit = false;
  /// If given, each token of y has a factor here. It multiplies the token's FP32 sums, before the bias and rounding.
  /// It needs `is_unsplit` and no SwiGLU, and on a GPU it needs Hopper and `palette`. So do experts with `swiglu_eager`
  /// or `swiglu_compiled`.
  const float* scales = nullptr;
};

}  // namespace welter
#pragma GCC visibility pop
