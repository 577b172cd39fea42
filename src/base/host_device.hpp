#pragma once

// Marks arithmetic that kernels and CPU code share, so that tests without a GPU run the kernels' own decoders.
#ifdef __CUDACC__
#define WELTER_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define WELTER_HOST_DEVICE inline
#endif

#if defined(__CUDA_ARCH__)
#define WELTER_UNROLL _Pragma("unroll")
#define WELTER_KEEP_LOOP _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define WELTER_UNROLL
#define WELTER_KEEP_LOOP
#else
#define WELTER_UNROLL _Pragma("GCC unroll 16")
#define WELTER_KEEP_LOOP
#endif

namespace welter {

template <class T>
WELTER_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
WELTER_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace welter
