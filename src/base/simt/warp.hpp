// Lets code be written once for a warp. A GPU runs the lanes side by side, and a CPU runs them one after another.
#pragma once

#include <algorithm>

#include "base/simt/bits.hpp"

namespace welter::simt {

/// A value that differs between lanes.
template <class T>
struct PerLane {
#ifdef __CUDA_ARCH__
  T value;
  WELTER_HOST_DEVICE T& operator[](int /*lane*/) { return value; }
#else
  T values[kLanes];
  WELTER_HOST_DEVICE T& operator[](int lane) { return values[lane]; }
#endif
};

template <class Body>
WELTER_HOST_DEVICE void for_lanes(const Body& body) {
#ifdef __CUDA_ARCH__
  body(static_cast<int>(threadIdx.x % kLanes));
#else
  for (int lane = 0; lane < kLanes; ++lane) body(lane);
#endif
}

/// The mask of lanes for which `test` holds.
template <class Test>
WELTER_HOST_DEVICE Word lanes_where(const Test& test) {
  Word mask = 0;
#ifdef __CUDA_ARCH__
  for_lanes([&](int lane) { mask = __ballot_sync(~0U, test(lane)); });
#else
  for_lanes([&](int lane) { mask |= Word{test(lane)} << lane; });
#endif
  return mask;
}

/// The largest of the lanes' values, none of which is negative.
template <class Value>
WELTER_HOST_DEVICE int max_over_lanes(const Value& value) {
  int largest = 0;
#ifdef __CUDA_ARCH__
  for_lanes([&](int lane) { largest = __reduce_max_sync(~0U, value(lane)); });
#else
  for_lanes([&](int lane) { largest = std::max(largest, value(lane)); });
#endif
  return largest;
}

template <class Value>
WELTER_HOST_DEVICE int sum_over_lanes(const Value& value) {
  int sum = 0;
#ifdef __CUDA_ARCH__
  for_lanes([&](int lane) { sum = __reduce_add_sync(~0U, value(lane)); });
#else
  for_lanes([&](int lane) { sum += value(lane); });
#endif
  return sum;
}

/// Each lane gets the value of the lane before it, and lane 0 gets zero.
template <class Value>
WELTER_HOST_DEVICE PerLane<int> of_previous_lane(const Value& value) {
  PerLane<int> previous{};
  for_lanes([&](int lane) {
#ifdef __CUDA_ARCH__
    const int received = __shfl_up_sync(~0U, value(lane), 1);
    if (lane > 0) previous[lane] = received;
#else
    if (lane > 0) previous[lane] = value(lane - 1);
#endif
  });
  return previous;
}

/// Sets bits in a word that other lanes of the warp write too.
WELTER_HOST_DEVICE void merge_bits(std::byte* array, int index, Word bits) {
  if (bits == 0) return;
#ifdef __CUDA_ARCH__
  atomicOr(reinterpret_cast<Word*>(array) + index, bits);
#else
  store(array, index, load<Word>(array, index) | bits);
#endif
}

}  // namespace welter::simt
