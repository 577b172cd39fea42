// Hopper's Tensor Memory Accelerator (TMA). Each copy into shared memory reports its bytes to a barrier.
//
// A copy into the block's own memory says `.shared::cta`. For sm_120, `.shared::cluster` compiles to a system call.
#pragma once

#include <cuda.h>

#include "base/cuda/ptx/barrier.cuh"

namespace welter::cuda::ptx {

using CachePolicy = std::uint64_t;

/// Weights that are read once should be the first to leave L2, ahead of activations and the KV cache.
__device__ __forceinline__ CachePolicy cache_policy(bool read_once) {
  CachePolicy policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

/// Both addresses and the size are multiples of 16.
__device__ __forceinline__ void bulk_copy(SharedAddress to, const void* from, int bytes, Barrier landed,
                                          CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(
          to),
      "l"(from), "r"(bytes), "r"(landed.address), "l"(policy)
      : "memory");
}

/// Starts bringing the source of a bulk copy into L2. It needs no barrier.
__device__ __forceinline__ void bulk_prefetch(const void* from, int bytes, CachePolicy policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes), "l"(policy)
               : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Copies one box of a matrix. What lies outside the matrix arrives as zeros.
__device__ __forceinline__ void copy_box(SharedAddress to, const CUtensorMap& map, int column, int row,
                                         Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(landed.address)
      : "memory");
}

/// Like `copy_box`, multicast to the same address and barrier in both blocks of a cluster of two.
__device__ __forceinline__ void copy_box_to_pair(SharedAddress to, const CUtensorMap& map, int column, int row,
                                                 Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(landed.address), "h"(std::uint16_t{0b11})
      : "memory");
}

/// Lets TMA see what this thread has written to shared memory.
__device__ __forceinline__ void publish_to_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Copies one box out of shared memory. What lies outside the matrix is dropped.
__device__ __forceinline__ void store_box(SharedAddress from, const CUtensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(column),
               "r"(row), "r"(from)
               : "memory");
}

/// Waits until the boxes that this thread has stored have left shared memory.
__device__ __forceinline__ void wait_until_boxes_are_read() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace welter::cuda::ptx
