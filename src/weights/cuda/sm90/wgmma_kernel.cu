// The fused kernel for Hopper. docs/internals/kernels.md explains its design.
#include "weights/cuda/sm90/kernels.hpp"
#include "weights/cuda/sm90/wgmma_consumer.cuh"
#include "weights/cuda/sm90/wgmma_loaders.cuh"

namespace welter::cuda {
namespace {

template <class Code, int Tokens, bool Follows = false>
__global__ void __maxnreg__(WgmmaWidths::of<Code>().registers(Tokens))
    fused_wgmma(const __grid_constant__ TensorMaps maps, const __grid_constant__ GemmArguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  const WgmmaBlock<Code, Tokens, false, Follows> block{{arguments}, memory};
  const int consumer_warps = block.consumers() * layout::kStrips;
  if (block.warp == 0) {
    WgmmaLoader(block).prefetch_first_tiles();
  } else if (block.warp < consumer_warps && ptx::elect()) {
    block.init_barriers();
  }
  __syncwarp();
  if (block.multicasts()) ptx::cluster_arrive();
  ptx::allow_next_kernel();

  if (block.warp >= consumer_warps) {
    ptx::shrink_registers<kLoaderRegisters>();
    WgmmaLoader(block).run(block.warp - consumer_warps, maps);
  } else {
    block.wait_for_barriers();
    ptx::grow_registers<consumer_registers(WgmmaWidths::of<Code>(), Tokens)>();
    WgmmaConsumer(block).run();
  }
}

template <class Code>
constexpr bool has_width(int tokens) {
  return WgmmaWidths::of<Code>().has(tokens);
}

}  // namespace

WgmmaKernel following_wgmma_kernel(int tile_tokens) {
  return with_tile_tokens<kMaxTileTokens, has_width<layout::PaletteCode>>(
      tile_tokens, [](auto tokens) { return &fused_wgmma<layout::PaletteCode, decltype(tokens)::value, true>; });
}

WgmmaKernel wgmma_kernel(Layout layout, int tile_tokens) {
  return layout::with_code(layout, [&]<class Code>(Code /*code*/) {
    return with_tile_tokens<kMaxTileTokens, has_width<Code>>(
        tile_tokens, [](auto tokens) { return &fused_wgmma<Code, decltype(tokens)::value>; });
  });
}

}  // namespace welter::cuda
