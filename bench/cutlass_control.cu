#include <cutlass/gemm/device/gemm_universal.h>

#include <memory>

#include "base/cuda/runtime.hpp"
#include "base/host_device.hpp"
#include "cutlass_control.hpp"

namespace welter::bench {
namespace {

namespace gemm = cutlass::gemm;
using Element = cutlass::bfloat16_t;
using Tiled = gemm::threadblock::GemmIdentityThreadblockSwizzle<8>;
using StreamK = gemm::threadblock::ThreadblockSwizzleStreamK;

constexpr int kVectorValues = 8;

/// A block's tile of tokens, rows and columns, the part of it that one warp has, and the depth of its ring.
template <int Tokens, int Rows, int Columns, int WarpTokens, int WarpRows, int Stages>
struct Tile {
  template <class Order>
  using Gemm = gemm::device::GemmUniversal<
      Element, cutlass::layout::RowMajor, Element, cutlass::layout::ColumnMajor, Element, cutlass::layout::RowMajor,
      float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, gemm::GemmShape<Tokens, Rows, Columns>,
      gemm::GemmShape<WarpTokens, WarpRows, Columns>, gemm::GemmShape<16, 8, 16>,
      cutlass::epilogue::thread::LinearCombination<Element, kVectorValues, float, float>, Order, Stages>;
};

void check(cutlass::Status status) {
  if (status != cutlass::Status::kSuccess)
    throw Error(std::string("CUTLASS failed: ") + cutlassGetStatusString(status));
}

struct Finder {
  const DenseView& shape;
  const Product& product;
  const Queue& queue;
  std::vector<CutlassGemm> found{};

  template <class Gemm>
  void add(int split, const std::string& order) {
    using Block = typename Gemm::ThreadblockShape;
    const GpuProperties& gpu = gpu_properties(queue.device);
    const auto tokens = static_cast<int>(product.tokens);
    const auto rows = static_cast<int>(shape.out_features);
    const auto columns = static_cast<int>(shape.in_features);
    const std::int64_t blocks = std::int64_t{ceil_div(tokens, +Block::kM)} * ceil_div(rows, +Block::kN) * split;
    const bool suits_tokens = Block::kM <= std::max(2 * tokens, 32) && 4 * Block::kM >= std::min(tokens, 256);
    const bool suits_split = split == 1 || (blocks <= 8 * gpu.multiprocessors && 2 * split * Block::kK <= columns);
    if (!suits_tokens || !suits_split || sizeof(typename Gemm::GemmKernel::SharedStorage) > gpu.shared_bytes_per_block)
      return;

    const std::int64_t x_stride = columns;
    const std::int64_t y_stride = rows;
    typename Gemm::Arguments arguments(gemm::GemmUniversalMode::kGemm, {tokens, rows, columns}, split, {1.0F, 0.0F},
                                       product.x, shape.data, product.y, product.y, 0, 0, 0, 0, x_stride, x_stride,
                                       y_stride, y_stride);
    check(Gemm::can_implement(arguments));
    // The kernel leaves its flags as it found them, so they are cleared only here, outside the timing.
    const auto workspace = std::make_shared<Buffer>(Gemm::get_workspace_size(arguments) + 1, queue.device);
    Gemm operation;
    check(operation.initialize(arguments, workspace->data(), cuda::stream_of(queue)));
    const auto launch = [operation, arguments, workspace, own_queue = queue](const Bf16* weights) mutable {
      const cuda::DeviceGuard guard(own_queue.device);
      arguments.ptr_B = weights;
      check(operation.update(arguments));
      check(operation.run(cuda::stream_of(own_queue)));
    };
    found.push_back({std::to_string(Block::kN) + "x" + std::to_string(Block::kM) + "x" + std::to_string(Block::kK) +
                         " stages " + std::to_string(Gemm::kStages) + " " + order,
                     launch});
  }

  template <class... Tiles>
  void add_tiles() {
    for (const int split : {1, 2, 3, 4, 8}) {
      (add<typename Tiles::template Gemm<Tiled>>(split, "split " + std::to_string(split)), ...);
    }
    (add<typename Tiles::template Gemm<StreamK>>(1, "Stream-K"), ...);
  }
};

}  // namespace

std::vector<CutlassGemm> cutlass_gemms(const DenseView& shape, const Product& product, const Queue& queue) {
  if (shape.out_features % kVectorValues != 0 || shape.in_features % kVectorValues != 0) {
    throw Error("CUTLASS needs both sides of the matrix to be multiples of 8");
  }
  const cuda::DeviceGuard guard(queue.device);
  Finder finder{shape, product, queue};
  // All but the last fit into 99 KB.
  finder.add_tiles<Tile<16, 64, 64, 16, 32, 4>, Tile<16, 128, 64, 16, 32, 5>, Tile<32, 64, 64, 16, 32, 4>,
                   Tile<32, 128, 64, 32, 32, 4>, Tile<64, 64, 64, 32, 32, 5>, Tile<64, 128, 64, 32, 64, 4>,
                   Tile<64, 256, 32, 64, 64, 4>, Tile<128, 128, 32, 64, 64, 5>, Tile<128, 128, 64, 64, 64, 3>,
                   Tile<128, 256, 32, 64, 64, 4>, Tile<256, 128, 32, 64, 64, 4>, Tile<128, 256, 64, 64, 64, 3>>();
  return std::move(finder.found);
}

}  // namespace welter::bench
