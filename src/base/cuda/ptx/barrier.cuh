// Hopper's barriers: in shared memory, across a cluster, and between kernels.
#pragma once

#include <cstdint>

namespace welter::cuda::ptx {

/// An address in shared memory. It takes one register, where a pointer takes two.
using SharedAddress = std::uint32_t;

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

/// Returns the address of the same place in another block of the cluster.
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
  __device__ __forceinline__ void arrive(int arrivals = 1) const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  /// Arrives once this thread's `copy_async`s so far have landed.
  __device__ __forceinline__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  /// Arrives at this barrier in the block of that rank. It uses a predicate, to avoid a branch.
  __device__ __forceinline__ void arrive_in_block_if(bool wanted, int rank, int arrivals = 1) const {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%1], %2; }" ::"r"(
                     int{wanted}),
                 "r"(in_block(address, rank)), "r"(arrivals)
                 : "memory");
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

/// Waits for two barriers in one loop, so that their latencies overlap.
__device__ __forceinline__ void wait_for_both(Barrier first, std::uint32_t first_parity, Barrier second,
                                              std::uint32_t second_parity) {
  asm volatile(
      "{\n"
      "  .reg .pred ended, too;\n"
      "  again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 too, [%2], %3;\n"
      "  and.pred ended, ended, too;\n"
      "  @!ended bra again;\n"
      "}" ::"r"(first.address),
      "r"(first_parity), "r"(second.address), "r"(second_parity)
      : "memory");
}

/// Makes initialised barriers visible to TMA and to the cluster.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// One of the block's numbered barriers, which opens when `threads` are waiting at it.
__device__ __forceinline__ void wait_for_threads(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

/// The barrier for all threads of the cluster. It does not order memory, so data between blocks must go by `send`.
__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
__device__ __forceinline__ void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

/// Returns true in one lane of a converged warp. If any other test picks the lane, the compiler wraps each bulk copy in
/// a loop over the lanes.
__device__ __forceinline__ bool elect() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// Stores to block `rank` of the cluster, and reports the bytes to its barrier. To its own block, a thread stores
/// plainly and reports nothing.
__device__ __forceinline__ void send(float4 values, int rank, bool is_own, SharedAddress to, Barrier landed) {
  asm volatile(
      "{\n"
      "  .reg .pred own;\n"
      "  setp.ne.u32 own, %4, 0;\n"
      "  @own st.shared.v4.f32 [%5], {%0, %1, %2, %3};\n"
      "  @!own st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%6], {%0, %1, %2, %3}, [%7];\n"
      "}" ::"f"(values.x),
      "f"(values.y), "f"(values.z), "f"(values.w), "r"(int{is_own}), "r"(to), "r"(in_block(to, rank)),
      "r"(in_block(landed.address, rank))
      : "memory");
}

/// Lets the stream's next kernel start, if that was launched with PDL. Before Hopper it does nothing.
__device__ __forceinline__ void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits until the stream's previous kernel has finished and its writes are visible. Without PDL it returns at once.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace welter::cuda::ptx
