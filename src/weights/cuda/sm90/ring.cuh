// The ring buffer in shared memory that makes up the pipeline between producer warps and consumer warps.
#pragma once

#include "base/cuda/ptx/barrier.cuh"

namespace welter::cuda {

/// One thread's position in a ring. Each stage has a `full` and an `empty` barrier, side by side.
class Ring {
 public:
  static constexpr int kStageBarrierBytes = 2 * ptx::Barrier::kBytes;

  __device__ Ring(ptx::SharedAddress barriers, int stages) : barriers_(barriers), stages_(stages) {}

  /// Sets up every `stride`-th stage from `first` on.
  __device__ void init(int first, int stride, int fillers, int emptiers) const {
#pragma unroll 1
    for (int stage = first; stage < stages_; stage += stride) {
      full_of(stage).init(fillers);
      empty_of(stage).init(emptiers);
    }
  }

  __device__ int stage() const { return stage_; }
  __device__ ptx::Barrier full() const { return full_of(stage_); }
  __device__ ptx::Barrier empty() const { return empty_of(stage_); }

  __device__ void wait_until_full() const { full().wait(phase_); }
  __device__ void wait_until_full_with(const Ring& other) const {
    ptx::wait_for_both(full(), phase_, other.full(), other.phase_);
  }
  __device__ void wait_until_empty() const { empty().wait(phase_ ^ 1); }

  __device__ void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  __device__ void skip(unsigned stages) {
    const unsigned phases = (stage_ + stages) / stages_;
    stage_ += stages - phases * stages_;
    phase_ ^= phases % 2;
  }

 private:
  __device__ ptx::Barrier full_of(int stage) const { return {barriers_ + stage * kStageBarrierBytes}; }
  __device__ ptx::Barrier empty_of(int stage) const { return {full_of(stage).address + ptx::Barrier::kBytes}; }

  ptx::SharedAddress barriers_;
  int stages_;
  int stage_ = 0;
  std::uint32_t phase_ = 0;
};

}  // namespace welter::cuda
