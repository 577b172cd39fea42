// Element-wise steps around a product.
#include "base/cuda/ptx/barrier.cuh"
#include "weights/cuda/passes.hpp"
#include "weights/cuda/piece.cuh"
#include "weights/cuda/swiglu.cuh"

namespace welter::cuda {
namespace {

template <bool Gated>
__global__ void __launch_bounds__(kElementThreads) map_rows(const RowMap map) {
  for (std::int64_t index = std::int64_t{blockIdx.x} * kElementThreads + threadIdx.x; index < map.rows * map.to_columns;
       index += std::int64_t{gridDim.x} * kElementThreads) {
    const Bf16* from = map.from + index / map.to_columns * map.from_stride;
    const std::int64_t column = index % map.to_columns;
    map.to[index / map.to_columns * map.to_stride + column] =
        Gated ? __bfloat16_as_ushort(swiglu(reinterpret_cast<const __nv_bfloat162*>(from)[column])) : from[column];
  }
}

template <int Outputs>
__global__ void __launch_bounds__(kElementThreads) follow_swiglu(const RowMap map, const Epilogue epilogue) {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const int piece = blockIdx.x * kElementThreads + threadIdx.x;
  if (piece >= map.to_columns / Outputs) return;
  for (std::int64_t row = blockIdx.y; row < map.rows; row += gridDim.y) {
    const auto pairs = reinterpret_cast<const Piece<2 * Outputs>*>(map.from + row * map.from_stride)[piece];
    Piece<Outputs> outputs;
#pragma unroll
    for (int at = 0; at < Outputs; ++at) {
      const __nv_bfloat162 pair(__ushort_as_bfloat16(pairs.values[2 * at]),
                                __ushort_as_bfloat16(pairs.values[2 * at + 1]));
      outputs.values[at] = __bfloat16_as_ushort(swiglu_like(epilogue, pair));
    }
    reinterpret_cast<Piece<Outputs>*>(map.to + row * map.to_stride)[piece] = outputs;
  }
}

}  // namespace

KernelPointer<RowMap, Epilogue> following_swiglu_kernel(bool wide) {
  return wide ? &follow_swiglu<kWideSwigluOutputs> : &follow_swiglu<1>;
}

KernelPointer<RowMap> copy_rows_kernel() { return &map_rows<false>; }

KernelPointer<RowMap> swiglu_kernel() { return &map_rows<true>; }

}  // namespace welter::cuda
