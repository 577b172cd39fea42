// The Hopper kernel for a matrix of too few rows to fill the GPU. It has the plain kernel's loaders and its bits.
#include "weights/cuda/sm90/kernels.hpp"
#include "weights/cuda/sm90/relay_consumer.cuh"
#include "weights/cuda/sm90/wgmma_loaders.cuh"

namespace welter::cuda {
namespace {

/// The rings and their barriers are those of a block with one consumer, since each stage goes to one warpgroup.
template <class Code, int Tokens>
__global__ void __launch_bounds__((kRelayWarpgroups + 1) * layout::kTileThreads, 1)
    relay_wgmma(const __grid_constant__ TensorMaps maps, const __grid_constant__ GemmArguments arguments) {
  constexpr int kConsumerWarps = kRelayWarpgroups * layout::kStrips;
  extern __shared__ __align__(1024) std::byte memory[];
  using Block = WgmmaBlock<Code, Tokens>;
  const Block block{{arguments}, memory};
  if (block.warp == 0) {
    WgmmaLoader(block).prefetch_first_tiles();
  } else if (block.warp < layout::kStrips && ptx::elect()) {
    block.init_barriers();
    RelayConsumer<Block>::init_barrier(block);
  }
  __syncwarp();
  ptx::allow_next_kernel();

  if (block.warp >= kConsumerWarps) return WgmmaLoader(block).run(block.warp - kConsumerWarps, maps);
  const Work work = find_work<Tokens, false>(arguments, block.cluster(), block.rank());
  RelayConsumer<Block>(block, work).run();
}

template <class Code>
constexpr bool has_width(int tokens) {
  return tokens <= kMostRelayTokens && WgmmaWidths::of<Code>().has(tokens);
}

template <class Code>
WgmmaKernel kernel_of(int tile_tokens) {
  return with_tile_tokens<kMaxTileTokens, has_width<Code>>(
      tile_tokens, [](auto tokens) { return &relay_wgmma<Code, decltype(tokens)::value>; });
}

}  // namespace

WgmmaKernel relay_kernel(Layout layout, int tile_tokens) {
  return layout::with_code(layout, [&]<class Code>(Code /*code*/) -> WgmmaKernel {
    if constexpr (Code::kRanked) return kernel_of<Code>(tile_tokens);
    return nullptr;
  });
}

}  // namespace welter::cuda
