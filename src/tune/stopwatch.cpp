#include "tune/stopwatch.hpp"

#include <chrono>

#ifdef WELTER_HAS_CUDA
#include "base/cuda/runtime.hpp"
#endif

namespace welter {

#ifdef WELTER_HAS_CUDA
using cuda::check;

struct Stopwatch::Gpu {
  using OwnedGraph = cuda::Owned<cudaGraph_t, cudaGraphDestroy>;

  /// No recording comes near this long, so a queue that is still busy has a kernel that waits for ever.
  static constexpr std::chrono::seconds kPatience{8};

  explicit Gpu(Device device) : current(device), stream(cuda::create_stream(cudaStreamDefault)) {}

  [[nodiscard]] OwnedGraph capture(const std::function<void()>& work) const {
    check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeRelaxed), "starting a capture");
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();  // The stream is of no use until the capture has ended.
    }
    cudaGraph_t captured = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream.get(), &captured);
    OwnedGraph graph(captured);
    if (failure) {
      cudaGetLastError();
      std::rethrow_exception(failure);
    }
    check(status, "ending a capture");
    return graph;
  }

  [[nodiscard]] Recording record(const std::function<void()>& work) const {
    cudaGraphExec_t created = nullptr;
    check(cudaGraphInstantiate(&created, capture(work).get(), 0), "instantiating a graph");
    const std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>> graph(created, cudaGraphExecDestroy);
    return [this, graph] { check(cudaGraphLaunch(graph.get(), stream.get()), "launching a graph"); };
  }

  /// Everything is enqueued before anything is awaited, so that the host's speed stays out of the times.
  std::vector<double> time(std::span<const Recording> recordings) {
    while (events.size() <= recordings.size()) events.push_back(cuda::create_event(cudaEventDefault));
    check(cudaEventRecord(events[0].get(), stream.get()), "recording an event");
    for (std::size_t index = 0; index < recordings.size(); ++index) {
      recordings[index]();
      check(cudaEventRecord(events[index + 1].get(), stream.get()), "recording an event");
    }
    wait();
    std::vector<double> microseconds;
    for (std::size_t index = 0; index < recordings.size(); ++index) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, events[index].get(), events[index + 1].get()), "reading the clock");
      microseconds.push_back(1e3 * milliseconds);
    }
    return microseconds;
  }

  void wait() const {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    cudaError_t status = cudaStreamQuery(stream.get());
    for (; status == cudaErrorNotReady; status = cudaStreamQuery(stream.get())) {
      if (std::chrono::steady_clock::now() > deadline) throw DeviceLost("a kernel hangs");
    }
    if (status != cudaSuccess) throw DeviceLost(std::string("a kernel crashed: ") + cudaGetErrorString(status));
  }

  cuda::DeviceGuard current;
  cuda::OwnedStream stream;
  std::vector<cuda::OwnedEvent> events;
};
#else
struct Stopwatch::Gpu {};
#endif

Stopwatch::Stopwatch(Device device, int threads) : queue_{device, nullptr, threads} {
  if (!device.is_cuda()) return;
  gpu_properties(device);  // This throws with the cause, also in a CPU-only build.
#ifdef WELTER_HAS_CUDA
  gpu_ = std::make_unique<Gpu>(device);
  queue_.stream = gpu_->stream.get();
#endif
}

Stopwatch::~Stopwatch() = default;

Recording Stopwatch::record(const std::function<void()>& work) const {
#ifdef WELTER_HAS_CUDA
  if (gpu_) return gpu_->record(work);
#endif
  return work;
}

std::vector<double> Stopwatch::time(std::span<const Recording> recordings) {
#ifdef WELTER_HAS_CUDA
  if (gpu_) return gpu_->time(recordings);
#endif
  std::vector<double> microseconds;
  for (const Recording& recording : recordings) {
    const auto start = std::chrono::steady_clock::now();
    recording();
    microseconds.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
  }
  return microseconds;
}

void Stopwatch::wait() const {
#ifdef WELTER_HAS_CUDA
  if (gpu_) gpu_->wait();
#endif
}

void make_room(Buffer& buffer, std::size_t bytes, Device device) {
  if (buffer.size() < bytes) buffer = Buffer(bytes, device);
}

}  // namespace welter
