// Element-wise steps around a product.
#include "weights/cuda/passes.hpp"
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

}  // namespace

KernelPointer<RowMap> copy_rows_kernel() { return &map_rows<false>; }

KernelPointer<RowMap> swiglu_kernel() { return &map_rows<true>; }

}  // namespace welter::cuda
