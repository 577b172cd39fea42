#include <bit>
#include <chrono>
#include <type_traits>

#include "common/cuda_runtime.hpp"
#include "gpu_checks.hpp"
#include "rig.hpp"

namespace welter::bench {
namespace {

using cuda::check;

/// No replay comes near this long, so a queue that is still busy has a kernel that waits for ever.
constexpr std::chrono::seconds kPatience{8};
constexpr int kBlocksPerMultiprocessor = 4;

using OwnedGraph = cuda::Owned<cudaGraph_t, cudaGraphDestroy>;

class GpuRig final : public Rig {
 public:
  explicit GpuRig(Device device)
      : device_(device),
        properties_(gpu_properties(device)),
        current_(device),
        stream_(cuda::create_stream(cudaStreamDefault)),
        counter_(sizeof(Counter), device) {}

  [[nodiscard]] Queue queue() const override { return {device_, stream_.get()}; }
  [[nodiscard]] std::int64_t memory_bytes() const override { return properties_.memory_bytes; }
  [[nodiscard]] std::int64_t cache_bytes() const override { return properties_.l2_bytes; }

  Replay record(const std::function<void()>& work) override {
    const OwnedGraph graph = capture(work);
    cudaGraphExec_t created = nullptr;
    check(cudaGraphInstantiate(&created, graph.get(), 0), "instantiating a graph");
    const std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>> executable(created, cudaGraphExecDestroy);
    return [this, executable](int times) { return replay(executable.get(), times); };
  }

  void wait() override {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    cudaError_t status = cudaStreamQuery(stream_.get());
    for (; status == cudaErrorNotReady; status = cudaStreamQuery(stream_.get())) {
      if (std::chrono::steady_clock::now() > deadline) throw DeviceLost("a kernel hangs");
    }
    if (status != cudaSuccess) throw DeviceLost(std::string("a kernel crashed: ") + cudaGetErrorString(status));
  }

  void fill(std::span<std::byte> memory, int byte) override {
    if (!memory.empty()) check(cudaMemsetAsync(memory.data(), byte, memory.size(), stream_.get()), "filling memory");
  }

  void read(std::span<const std::byte> memory) override {
    launch_read(grid(), memory.data(), memory.size(), counter_.as<Counter>());
    check(cudaGetLastError(), "launching a read");
  }

  void reference(const DenseView& weights, const Bf16* x, std::int64_t tokens, Expected* expected) override {
    launch_reference(grid(), weights.data, x, weights.out_features, weights.in_features, tokens, expected);
    check(cudaGetLastError(), "launching the reference product");
  }

  float worst_error(std::span<const Bf16> y, std::span<const Expected> expected) override {
    fill(counter_.span(), 0);
    launch_worst_error(grid(), y.data(), y.size(), expected.data(), expected.size(), counter_.as<Counter>());
    return std::bit_cast<float>(static_cast<std::uint32_t>(fetch_counter()));
  }

  std::int64_t count_differences(std::span<const Bf16> first, const Bf16* second) override {
    fill(counter_.span(), 0);
    launch_count_differences(grid(), first.data(), second, first.size(), counter_.as<Counter>());
    return static_cast<std::int64_t>(fetch_counter());
  }

 private:
  using Counter = unsigned long long;

  [[nodiscard]] Grid grid() const { return {properties_.multiprocessors * kBlocksPerMultiprocessor, stream_.get()}; }

  Counter fetch_counter() {
    const cudaError_t launched = cudaGetLastError();
    wait();
    check(launched, "launching a check");
    Counter counter = 0;
    check(cudaMemcpy(&counter, counter_.data(), sizeof counter, cudaMemcpyDeviceToHost), "fetching a check's result");
    return counter;
  }

  OwnedGraph capture(const std::function<void()>& work) {
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed), "starting a capture");
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();  // The stream is of no use until the capture has ended.
    }
    cudaGraph_t captured = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream_.get(), &captured);
    OwnedGraph graph(captured);
    if (failure) {
      cudaGetLastError();
      std::rethrow_exception(failure);
    }
    check(status, "ending a capture");
    return graph;
  }

  /// Everything is enqueued before anything is awaited, so that the host's speed stays out of the times.
  std::vector<double> replay(cudaGraphExec_t graph, int times) {
    while (std::ssize(events_) <= times) events_.push_back(cuda::create_event(cudaEventDefault));
    check(cudaEventRecord(events_[0].get(), stream_.get()), "recording an event");
    for (int index = 1; index <= times; ++index) {
      check(cudaGraphLaunch(graph, stream_.get()), "launching a graph");
      check(cudaEventRecord(events_[index].get(), stream_.get()), "recording an event");
    }
    wait();
    std::vector<double> microseconds;
    for (int index = 1; index <= times; ++index) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, events_[index - 1].get(), events_[index].get()), "reading the clock");
      microseconds.push_back(1e3 * milliseconds);
    }
    return microseconds;
  }

  Device device_;
  GpuProperties properties_;
  cuda::DeviceGuard current_;
  cuda::OwnedStream stream_;
  std::vector<cuda::OwnedEvent> events_;
  Buffer counter_;
};

}  // namespace

std::unique_ptr<Rig> make_gpu_rig(Device device) { return std::make_unique<GpuRig>(device); }

}  // namespace welter::bench
