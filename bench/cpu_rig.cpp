#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/bf16.hpp"
#include "rig.hpp"

namespace welter::bench {
namespace {

constexpr std::int64_t kAssumedCacheBytes = std::int64_t{32} << 20;

class CpuRig final : public Rig {
 public:
  explicit CpuRig(int threads) : Rig(Device::cpu(), threads > 0 ? threads : omp_get_max_threads()) {}

  [[nodiscard]] std::int64_t memory_bytes() const override { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

  [[nodiscard]] std::int64_t cache_bytes() const override {
    const std::int64_t reported = sysconf(_SC_LEVEL3_CACHE_SIZE);
    return reported > 0 ? reported : kAssumedCacheBytes;
  }

  void fill(std::span<std::byte> memory, int byte) override { std::ranges::fill(memory, static_cast<std::byte>(byte)); }

  void read(std::span<const std::byte> memory) override {
    // One byte of a cache line fetches all of it, and leaves the core free to run far ahead.
    constexpr std::size_t kLineBytes = 64;
    constexpr std::size_t kAheadBytes = 16384;
    unsigned digest = 0;
#pragma omp parallel for schedule(static) reduction(^ : digest) num_threads(queue().threads)
    for (std::size_t line = 0; line < memory.size(); line += kLineBytes) {
      __builtin_prefetch(memory.data() + line + kAheadBytes, 0, 2);  // The hardware's prefetcher stops at each page.
      digest ^= static_cast<unsigned>(memory[line]);
    }
    digest_ = digest;
  }

  void reference(const DenseView& weights, const Bf16* x, std::int64_t tokens, Expected* expected) override {
#pragma omp parallel for schedule(static) num_threads(queue().threads)
    for (std::int64_t row = 0; row < weights.out_features; ++row) {
      for (std::int64_t token = 0; token < tokens; ++token) {
        float sum = 0;
        float squares = 0;
#pragma omp simd reduction(+ : sum, squares)
        for (std::int64_t column = 0; column < weights.in_features; ++column) {
          const float term = to_float(weights.data[row * weights.in_features + column]) *
                             to_float(x[token * weights.in_features + column]);
          sum += term;
          squares += term * term;
        }
        expected[token * weights.out_features + row] = {sum, std::sqrt(squares)};
      }
    }
  }

  float worst_error(std::span<const Bf16> y, std::span<const Expected> expected) override {
    float worst = 0;
    for (std::size_t index = 0; index < y.size(); ++index) {
      worst = std::max(worst, relative_error(to_float(y[index]), expected[index % expected.size()]));
    }
    return worst;
  }

  std::int64_t count_differences(std::span<const Bf16> first, const Bf16* second) override {
    std::int64_t differences = 0;
    for (std::size_t index = 0; index < first.size(); ++index) differences += first[index] != second[index] ? 1 : 0;
    return differences;
  }

 private:
  volatile unsigned digest_ = 0;
};

}  // namespace

std::unique_ptr<Rig> make_rig(Device device, int threads) {
  if (device.is_cuda()) gpu_properties(device);  // Throws, with the cause, in a CPU-only build too.
#ifdef WELTER_HAS_CUDA
  if (device.is_cuda()) return make_gpu_rig(device);
#endif
  return std::make_unique<CpuRig>(threads);
}

}  // namespace welter::bench
