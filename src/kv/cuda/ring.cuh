// A ring of pages in shared memory: TMA fills it where the GPU has that, and otherwise the lanes do.
#pragma once

#include "base/cuda/ptx/ampere.cuh"
#include "base/cuda/ptx/bulk_copy.cuh"
#include "base/simt/bits.hpp"

namespace welter::cuda {

inline constexpr int kMostPageStages = 3;

/// The ring's barriers, which follow its stages.
inline constexpr int kPageBarrierBytes = kMostPageStages * ptx::Barrier::kBytes;

/// A ring belongs to one warp, or to all `Warps` of a block. This waits for all that it belongs to.
template <int Warps>
__device__ __forceinline__ void sync_ring_warps() {
  if constexpr (Warps == 1) {
    __syncwarp();
  } else {
    __syncthreads();
  }
}

/// Each stage is filled, or skipped, before it is waited for. All lanes have left a stage before it is filled again.
/// Every warp of the ring makes every call.
/// A stage holds one slice of each of `StagePages` pages.
template <int SliceBytes, int StagePages, int Warps, bool HasTma>
class PageRing {
 public:
  static constexpr int kStageBytes = StagePages * SliceBytes;

  [[nodiscard]] __device__ std::byte* at(int stage) const { return memory_ + stage * kStageBytes; }

  __device__ PageRing(std::byte* memory, int stages) : memory_(memory), stages_(stages) {
    if (const int lane = threadIdx.x % (Warps * simt::kLanes); lane < stages) barrier(lane).init(1);
    ptx::publish_barriers();
    sync_ring_warps<Warps>();
  }

  __device__ __forceinline__ void fill(int stage, const std::byte* const (&from)[StagePages], bool is_read_once) const {
    __syncwarp();
    if (ptx::elect() && (Warps == 1 || threadIdx.x < simt::kLanes)) {
      barrier(stage).arrive_expecting(kStageBytes);
#pragma unroll
      for (int page = 0; page < StagePages; ++page) {
        ptx::bulk_copy(ptx::shared_address(at(stage)) + page * SliceBytes, from[page], SliceBytes, barrier(stage),
                       ptx::cache_policy(is_read_once));
      }
    }
  }

  __device__ void skip() const {}

  /// Every lane calls this after it has written to a stage, so that the next copy lands after those writes.
  __device__ void finish_writes() const { ptx::publish_to_copies(); }

  __device__ __forceinline__ void wait(int stage, int lap) const {
    barrier(stage).wait(lap & 1);
    __syncwarp();
  }

 private:
  [[nodiscard]] __device__ ptx::Barrier barrier(int stage) const {
    return {ptx::shared_address(at(stages_)) + stage * ptx::Barrier::kBytes};
  }

  std::byte* memory_;
  int stages_;
};

template <int SliceBytes, int StagePages, int Warps>
class PageRing<SliceBytes, StagePages, Warps, false> {
 public:
  static constexpr int kStageBytes = StagePages * SliceBytes;

  [[nodiscard]] __device__ std::byte* at(int stage) const { return memory_ + stage * kStageBytes; }

  __device__ PageRing(std::byte* memory, int stages) : memory_(memory), stages_(stages) {}

  __device__ __forceinline__ void fill(int stage, const std::byte* const (&from)[StagePages],
                                       bool /*is_read_once*/) const {
    const int lane_offset = threadIdx.x % (Warps * simt::kLanes) * 16;
#pragma unroll
    for (int page = 0; page < StagePages; ++page) {
      std::byte* to = at(stage) + page * SliceBytes + lane_offset;
#pragma unroll
      for (int offset = 0; offset < SliceBytes; offset += Warps * simt::kLanes * 16) {
        if (offset + lane_offset < SliceBytes) ptx::copy_async(to + offset, from[page] + lane_offset + offset);
      }
    }
    ptx::commit_copies();
  }

  __device__ void skip() const { ptx::commit_copies(); }

  __device__ void finish_writes() const {}

  __device__ __forceinline__ void wait(int /*stage*/, int /*lap*/) const {
    ptx::wait_for_copies<kMostPageStages - 1>(stages_ - 1);
    sync_ring_warps<Warps>();
  }

 private:
  std::byte* memory_;
  int stages_;
};

}  // namespace welter::cuda
