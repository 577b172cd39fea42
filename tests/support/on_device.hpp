// Tests that run once on the CPU and once on a GPU.
#pragma once

#include <gtest/gtest.h>

#include <span>
#include <vector>

#include "welter/matrix.hpp"

namespace welter::testing {

inline constexpr Layout kLayouts[] = {Layout::dense, Layout::palette, Layout::huffman, Layout::block};

/// The last GPU, so that code which assumes device 0 fails where there are several.
inline Device test_gpu() { return Device::cuda(gpu_count() > 0 ? gpu_count() - 1 : 0); }

/// A copy of an array on a device.
template <class T>
class OnQueue {
 public:
  OnQueue(const std::vector<T>& values, const Queue& queue)
      : memory_(values.size() * sizeof(T), queue.device), queue_(queue) {
    copy_bytes(std::as_bytes(std::span(values)), memory_.data(), queue);
  }

  [[nodiscard]] T* data() const { return memory_.as<T>(); }
  [[nodiscard]] std::span<T> span() const { return {data(), memory_.size() / sizeof(T)}; }
  [[nodiscard]] std::vector<T> download() const {
    std::vector<T> values(span().size());
    copy_bytes(memory_.span(), reinterpret_cast<std::byte*>(values.data()), queue_);
    synchronize(queue_);
    return values;
  }

 private:
  Buffer memory_;
  Queue queue_;
};

struct HostMatrix {
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  std::vector<Bf16> values;

  [[nodiscard]] PackedMatrix pack(Layout layout, const Queue& queue, LayoutPolicy policy = LayoutPolicy::forced) const {
    const OnQueue weights(values, queue);
    return {{weights.data(), out_features, in_features}, layout, policy, queue};
  }
};

class GpuTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (gpu_count() == 0) GTEST_SKIP() << "needs a CUDA GPU";
  }
  const Queue queue{test_gpu()};
};

/// The parameter says whether the test is on the GPU.
class OnEachDevice : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam() && gpu_count() == 0) GTEST_SKIP() << "needs a CUDA GPU";
  }
  const Queue queue{GetParam() ? test_gpu() : Device::cpu()};
};

#define WELTER_ON_EACH_DEVICE(suite) \
  INSTANTIATE_TEST_SUITE_P(On, suite, ::testing::Bool(), [](const auto& test) { return test.param ? "Gpu" : "Cpu"; })

}  // namespace welter::testing
