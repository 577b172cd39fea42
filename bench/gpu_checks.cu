#include "gpu_checks.hpp"

namespace welter::bench {
namespace {

constexpr int kThreads = 512;
constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffff;

__device__ std::size_t thread_index() { return std::size_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ std::size_t thread_count() { return std::size_t{gridDim.x} * kThreads; }
__device__ float to_float(std::uint16_t value) { return __uint_as_float(unsigned{value} << 16); }

__global__ void read_all(const uint4* __restrict__ memory, std::size_t count, unsigned long long* sink) {
  unsigned digest = 0;
#pragma unroll 4
  for (std::size_t index = thread_index(); index < count; index += thread_count()) {
    const uint4 words = memory[index];
    digest ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  // This is almost never true, but the compiler cannot know that, so it keeps the loads.
  if (digest == 0x5eedbeef) *sink = digest;
}

/// One warp computes each output. Neighbouring warps use the same row of weights, so it is read from memory once.
__global__ void reference(const std::uint16_t* weights, const std::uint16_t* x, std::size_t out_features,
                          std::size_t in_features, std::size_t tokens, Expected* expected) {
  for (std::size_t output = thread_index() / kLanes; output < out_features * tokens;
       output += thread_count() / kLanes) {
    const std::size_t row = output / tokens;
    const std::size_t token = output % tokens;
    float sum = 0;
    float squares = 0;
#pragma unroll 4
    for (std::size_t column = threadIdx.x % kLanes; column < in_features; column += kLanes) {
      const float term = to_float(weights[row * in_features + column]) * to_float(x[token * in_features + column]);
      sum += term;
      squares += term * term;
    }
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
      squares += __shfl_xor_sync(kAllLanes, squares, distance);
    }
    if (threadIdx.x % kLanes == 0) expected[token * out_features + row] = {sum, sqrtf(squares)};
  }
}

__global__ void worst_error(const std::uint16_t* y, std::size_t outputs, const Expected* expected, std::size_t period,
                            unsigned long long* worst) {
  float error = 0;
  for (std::size_t index = thread_index(); index < outputs; index += thread_count()) {
    error = fmaxf(error, relative_error(to_float(y[index]), expected[index % period]));
  }
  const unsigned bits = __reduce_max_sync(kAllLanes, __float_as_uint(error));
  if (threadIdx.x % kLanes == 0 && bits != 0) atomicMax(worst, static_cast<unsigned long long>(bits));
}

__global__ void count_differences(const std::uint16_t* first, const std::uint16_t* second, std::size_t count,
                                  unsigned long long* differences) {
  unsigned long long found = 0;
  for (std::size_t index = thread_index(); index < count; index += thread_count()) {
    found += first[index] != second[index];
  }
  if (found != 0) atomicAdd(differences, found);
}

}  // namespace

void launch_read(Grid grid, const void* memory, std::size_t bytes, unsigned long long* sink) {
  read_all<<<grid.blocks, kThreads, 0, grid.stream>>>(static_cast<const uint4*>(memory), bytes / sizeof(uint4), sink);
}

void launch_reference(Grid grid, const std::uint16_t* weights, const std::uint16_t* x, std::int64_t out_features,
                      std::int64_t in_features, std::int64_t tokens, Expected* expected) {
  reference<<<grid.blocks, kThreads, 0, grid.stream>>>(weights, x, out_features, in_features, tokens, expected);
}

void launch_worst_error(Grid grid, const std::uint16_t* y, std::size_t outputs, const Expected* expected,
                        std::size_t period, unsigned long long* worst) {
  worst_error<<<grid.blocks, kThreads, 0, grid.stream>>>(y, outputs, expected, period, worst);
}

void launch_count_differences(Grid grid, const std::uint16_t* first, const std::uint16_t* second, std::size_t count,
                              unsigned long long* differences) {
  count_differences<<<grid.blocks, kThreads, 0, grid.stream>>>(first, second, count, differences);
}

}  // namespace welter::bench
