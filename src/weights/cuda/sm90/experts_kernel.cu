// The Hopper kernel for a stack of experts. docs/internals/kernels.md explains its design.
#include "weights/cuda/sm90/experts_gather.cuh"
#include "weights/cuda/sm90/kernels.hpp"
#include "weights/cuda/sm90/wgmma_consumer.cuh"
#include "weights/cuda/sm90/wgmma_loaders.cuh"

namespace welter::cuda {
namespace {

/// With wide tiles, the gatherers are a warpgroup of their own, and hold an address for each of up to 16 tokens.
constexpr int kGathererRegisters = 56;

/// With wide tiles, a block's warpgroups take all the registers of an SM.
template <class Code>
constexpr int start_registers(int tokens) {
  constexpr int kSmRegisters = 65536;
  if (!is_wide(tokens)) return WgmmaWidths::of<Code>().registers(tokens);
  return kSmRegisters / layout::kTileThreads / (most_expert_consumers(tokens) + 2) / 8 * 8;
}

template <class Code>
constexpr int expert_consumer_registers(int tokens) {
  if (!is_wide(tokens)) return consumer_registers(WgmmaWidths::of<Code>(), tokens);
  const int consumers = most_expert_consumers(tokens);
  return ((consumers + 2) * start_registers<Code>(tokens) - kLoaderRegisters - kGathererRegisters) / consumers;
}

template <class Code>
constexpr bool has_width(int tokens) {
  return has_expert_width(Code::kLayout, tokens);
}

template <class Code, int Tokens, bool Follows = false>
__global__ void __maxnreg__(start_registers<Code>(Tokens))
    fused_experts(const __grid_constant__ TensorMaps maps, const __grid_constant__ GemmArguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  using Block = WgmmaBlock<Code, Tokens, true, Follows>;
  const Block block{{arguments}, memory};
  const int loader_warp = block.warp - block.consumers() * layout::kStrips;
  if (block.warp > 0 && loader_warp < 0 && ptx::elect()) block.init_barriers();
  __syncwarp();
  // The wait comes first, so that the routing is complete before any later kernel can start.
  if (!arguments.groups.is_settled) ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  if (loader_warp < 0) {
    block.wait_for_barriers();
    ptx::grow_registers<expert_consumer_registers<Code>(Tokens)>();
    WgmmaConsumer(block).run();
  } else if (is_wide(Tokens) && loader_warp >= layout::kStrips) {
    ptx::shrink_registers<kGathererRegisters>();
    TokenGatherer(block).run();
  } else {
    ptx::shrink_registers<kLoaderRegisters>();
    if (!is_wide(Tokens) && loader_warp >= 2) return TokenGatherer(block).run();
    WgmmaLoader(block).run(loader_warp, maps);
  }
}

}  // namespace

WgmmaKernel following_experts_kernel(int tile_tokens) {
  return with_tile_tokens<kWideExpertTokens, has_width<layout::PaletteCode>>(
      tile_tokens, [](auto tokens) { return &fused_experts<layout::PaletteCode, decltype(tokens)::value, true>; });
}

WgmmaKernel experts_kernel(Layout layout, int tile_tokens) {
  return layout::with_code(layout, [&]<class Code>(Code /*code*/) {
    return with_tile_tokens<kWideExpertTokens, has_width<Code>>(
        tile_tokens, [](auto tokens) { return &fused_experts<Code, decltype(tokens)::value>; });
  });
}

}  // namespace welter::cuda
