#include "base/cuda/ptx/barrier.cuh"
#include "weights/cuda/norm.hpp"
#include "weights/cuda/piece.cuh"

namespace welter::cuda {
namespace {

constexpr int kWarpLanes = 32;
constexpr int kValues = 8;
constexpr int kPieces = kNormThreadValues / kValues;

__device__ float sum_over_warp(float value) {
  for (int distance = kWarpLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

__device__ float sum_over_block(float value) {
  __shared__ float of_warp[kWarpLanes];
  const unsigned lane = threadIdx.x % kWarpLanes;
  value = sum_over_warp(value);
  if (lane == 0) of_warp[threadIdx.x / kWarpLanes] = value;
  __syncthreads();
  return sum_over_warp(lane < blockDim.x / kWarpLanes ? of_warp[lane] : 0);
}

__global__ void __launch_bounds__(kMostNormWidth / kNormThreadValues) add_and_norm(const ResidualNorm norm) {
  using Values = Piece<kValues>;
  const int pieces = static_cast<int>(norm.width) / kValues;
  const std::int64_t first = std::int64_t{blockIdx.x} * pieces;
  const auto piece = [](int index) { return static_cast<int>(threadIdx.x + index * blockDim.x); };
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();

  Values x[kPieces] = {};
  Values residual[kPieces] = {};
  Values weight[kPieces] = {};
#pragma unroll
  for (int index = 0; index < kPieces; ++index) {
    if (piece(index) >= pieces) continue;
    x[index] = reinterpret_cast<const Values*>(norm.x)[first + piece(index)];
    residual[index] = reinterpret_cast<const Values*>(norm.residual)[first + piece(index)];
    weight[index] = reinterpret_cast<const Values*>(norm.weight)[piece(index)];
  }
  float sums[kNormThreadValues];
  float squares = 0;
#pragma unroll
  for (int at = 0; at < kNormThreadValues; ++at) {
    sums[at] = x[at / kValues][at % kValues] + residual[at / kValues][at % kValues];
    squares = fmaf(sums[at], sums[at], squares);
  }
  const float scale = rsqrtf(sum_over_block(squares) / (pieces * kValues) + norm.epsilon);
#pragma unroll
  for (int index = 0; index < kPieces; ++index) {
    if (piece(index) >= pieces) continue;
    Values y;
    Values sum;
#pragma unroll
    for (int at = 0; at < kValues; ++at) {
      sum.set(at, sums[index * kValues + at]);
      y.set(at, sums[index * kValues + at] * scale * weight[index][at]);
    }
    reinterpret_cast<Values*>(norm.y)[first + piece(index)] = y;
    reinterpret_cast<Values*>(norm.sum)[first + piece(index)] = sum;
  }
}

}  // namespace

KernelPointer<ResidualNorm> add_rms_norm_kernel() { return &add_and_norm; }

}  // namespace welter::cuda
