// Hopper's barriers: in shared memory, across a cluster, and between kernels.
#pragma once

#include <cstdint>

namespace welter::cuda::ptx {

/// An address in the shared window: half the registers of a pointer.
using SharedAddress = std::uint32_t;

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

/// The same place in another block of the cluster.
__device__ __forceinline__ SharedAddress in_block(SharedAddress address, int rank) {
  SharedAddress mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

/// An mbarrier. A phase ends when all arrivals are in and all expected bytes have landed.
struct Barrier {
  static constexpr int kBytes = 8;
  SharedAddress address;

  __device__ __forceinline__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ __forceinline__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  __device__ __forceinline__ void arrive_in_block(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, rank)) : "memory");
  }
  __device__ __forceinline__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  /// Waits for the end of the phase with this parity. On a new barrier, parity 1 counts as ended.
  __device__ __forceinline__ void wait(std::uint32_t parity) const {
    asm volatile(
        "{\n"
        "  .reg .pred ended;\n"
        "  again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "  @!ended bra again;\n"
        "}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

/// Makes initialised barriers visible to the copy engine and to the cluster.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// One of the block's numbered barriers, which opens when `threads` have arrived at it or are waiting at it.
template <int Number>
__device__ __forceinline__ void wait_for_threads(int threads) {
  asm volatile("bar.sync %0, %1;" ::"n"(Number), "r"(threads) : "memory");
}
template <int Number>
__device__ __forceinline__ void arrive_with_threads(int threads) {
  asm volatile("bar.arrive %0, %1;" ::"n"(Number), "r"(threads) : "memory");
}

/// Waits for every thread of the cluster. It is no fence: data between blocks goes by `send`.
__device__ __forceinline__ void cluster_meet() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

/// Stores to a block of the cluster, and reports the bytes to a barrier there. Both addresses come from `in_block`.
__device__ __forceinline__ void send(SharedAddress to, float4 values, SharedAddress landed) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(landed)
      : "memory");
}

/// Lets the stream's next kernel start, if it was launched with programmatic dependence.
__device__ __forceinline__ void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

/// Waits until the stream's previous kernel has finished and its writes are visible. Free after a plain launch.
__device__ __forceinline__ void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace welter::cuda::ptx
