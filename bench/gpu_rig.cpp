#include <bit>

#include "base/cuda/runtime.hpp"
#include "gpu_checks.hpp"
#include "rig.hpp"

namespace welter::bench {
namespace {

using cuda::check;

constexpr int kBlocksPerMultiprocessor = 4;

class GpuRig final : public Rig {
 public:
  explicit GpuRig(Device device)
      : Rig(device, 0), properties_(gpu_properties(device)), counter_(sizeof(Counter), device) {}

  [[nodiscard]] std::int64_t memory_bytes() const override { return properties_.memory_bytes; }
  [[nodiscard]] std::int64_t cache_bytes() const override { return properties_.l2_bytes; }

  void fill(std::span<std::byte> memory, int byte) override {
    if (!memory.empty())
      check(cudaMemsetAsync(memory.data(), byte, memory.size(), cuda::stream_of(queue())), "filling memory");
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

  [[nodiscard]] Grid grid() const {
    return {properties_.multiprocessors * kBlocksPerMultiprocessor, cuda::stream_of(queue())};
  }

  Counter fetch_counter() {
    const cudaError_t launched = cudaGetLastError();
    wait();
    check(launched, "launching a check");
    Counter counter = 0;
    check(cudaMemcpy(&counter, counter_.data(), sizeof counter, cudaMemcpyDeviceToHost), "fetching a check's result");
    return counter;
  }

  GpuProperties properties_;
  Buffer counter_;
};

}  // namespace

std::unique_ptr<Rig> make_gpu_rig(Device device) { return std::make_unique<GpuRig>(device); }

}  // namespace welter::bench
