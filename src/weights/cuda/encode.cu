// Runs the encoder of weights/layout/strip_encoder.hpp on a GPU.
#include "weights/cuda/passes.hpp"

namespace welter::cuda {
namespace {

using namespace layout;

constexpr int kWarps = kEncodeThreads / kLanes;

__device__ std::int64_t warp_index() { return std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kLanes; }

__global__ void __launch_bounds__(kEncodeThreads) choose_palettes(const __grid_constant__ EncodeArrays arrays) {
  __shared__ int all_counts[kWarps][kClasses];
  int* counts = all_counts[threadIdx.x / kLanes];
  const int lane = threadIdx.x % kLanes;
  const std::int64_t row = warp_index();
  for (int index = lane; index < kClasses; index += kLanes) counts[index] = 0;
  __syncwarp();
  if (row < arrays.geometry.out_features) {
    const Bf16* weights = arrays.weights + row * arrays.geometry.in_features;
#pragma unroll 8
    for (int column = lane; column < arrays.geometry.in_features; column += kLanes) {
      atomicAdd(counts + class_of(__ldg(weights + column)), 1);
    }
  }
  __syncwarp();
  write_palette(arrays, static_cast<int>(row), counts);
}
static_assert(kTileRows % kWarps == 0, "the grid covers the padded rows exactly");

__global__ void __launch_bounds__(kEncodeThreads)
    count_symbols(const __grid_constant__ EncodeArrays arrays, std::uint64_t* symbol_counts) {
  __shared__ Word counts[kSymbols];
  for (int symbol = threadIdx.x; symbol < kSymbols; symbol += kEncodeThreads) counts[symbol] = 0;
  __syncthreads();
  for (std::int64_t strip = warp_index(); strip < arrays.strips(); strip += gridDim.x * kWarps) {
    for_symbols(arrays, strip, [&](Word symbol) { atomicAdd(counts + symbol, 1); });
  }
  __syncthreads();
  for (int symbol = threadIdx.x; symbol < kSymbols; symbol += kEncodeThreads) {
    if (counts[symbol] != 0) atomicAdd(reinterpret_cast<unsigned long long*>(symbol_counts) + symbol, counts[symbol]);
  }
}

template <class Code>
__global__ void __launch_bounds__(kEncodeThreads) measure_strips(const __grid_constant__ EncodeArrays arrays) {
  if (warp_index() < arrays.strips()) measure_strip<Code>(arrays, warp_index());
}

template <class Code>
__global__ void __launch_bounds__(kEncodeThreads) write_strips(const __grid_constant__ EncodeArrays arrays) {
  if (warp_index() < arrays.strips()) write_strip<Code>(arrays, warp_index());
}

}  // namespace

EncodeKernel choose_palettes_kernel() { return &choose_palettes; }

CountKernel count_symbols_kernel() { return &count_symbols; }

EncodeKernel measure_strips_kernel(Layout layout) {
  return with_code(layout, [](auto code) { return &measure_strips<decltype(code)>; });
}

EncodeKernel write_strips_kernel(Layout layout) {
  return with_code(layout, [](auto code) { return &write_strips<decltype(code)>; });
}

}  // namespace welter::cuda
