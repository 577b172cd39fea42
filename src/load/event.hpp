// Ordering two queues, on any device.
#pragma once

#include "welter/device.hpp"

#ifdef WELTER_HAS_CUDA
#include "base/cuda/runtime.hpp"
#endif

namespace welter {

/// A point in one queue that another can wait for. On the CPU it does nothing, since work there is finished when its
/// call returns.
class Event {
#ifdef WELTER_HAS_CUDA
 public:
  void record(const Queue& queue) {
    if (!queue.device.is_cuda()) return;
    const cuda::DeviceGuard guard(queue.device);
    if (!event_) event_ = cuda::create_event(cudaEventDisableTiming);
    cuda::check(cudaEventRecord(event_.get(), cuda::stream_of(queue)), "recording an event");
  }

  void hold_back(const Queue& queue) const {
    if (!event_) return;
    const cuda::DeviceGuard guard(queue.device);
    cuda::check(cudaStreamWaitEvent(cuda::stream_of(queue), event_.get()), "ordering two streams");
  }

 private:
  cuda::OwnedEvent event_;
#else
 public:
  void record(const Queue& /*queue*/) {}
  void hold_back(const Queue& /*queue*/) const {}
#endif
};

}  // namespace welter
