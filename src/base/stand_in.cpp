#include "base/stand_in.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/host_device.hpp"
#include "base/text.hpp"
#include "welter/error.hpp"

namespace welter {
namespace {

struct OlderGpu {
  std::string_view isa;
  int compute_capability;
  int shared_bytes_per_multiprocessor;
};

constexpr std::array<OlderGpu, 3> kOlderGpus{
    {{"sm_80", 80, 164 << 10}, {"sm_86", 86, 100 << 10}, {"sm_89", 89, 100 << 10}}};

/// The driver rounds a block's shared memory up to a multiple of this.
constexpr int kSharedUnitBytes = 128;

}  // namespace

GpuProperties held_to(const GpuProperties& real, std::string_view isa) {
  if (isa.empty()) return real;
  const auto* older = std::ranges::find(kOlderGpus, isa, &OlderGpu::isa);
  if (older == kOlderGpus.end()) {
    throw Error(fmt::format("WELTER_GPU_ISA is {}, and must be sm_80, sm_86 or sm_89", in_quotes(isa)));
  }
  if (older->compute_capability == real.compute_capability) return real;
  if (older->compute_capability > real.compute_capability ||
      older->shared_bytes_per_multiprocessor > real.shared_bytes_per_multiprocessor) {
    throw Error(
        fmt::format("WELTER_GPU_ISA is {}, but {} is an sm_{} GPU with {} KB of shared memory, and cannot do "
                    "all that such a GPU does",
                    isa, real.name, real.compute_capability, real.shared_bytes_per_multiprocessor >> 10));
  }
  GpuProperties held = real;
  held.name = fmt::format("{} as {}", real.name, isa);
  held.compute_capability = older->compute_capability;
  held.shared_bytes_per_multiprocessor = older->shared_bytes_per_multiprocessor;
  held.shared_bytes_per_block = older->shared_bytes_per_multiprocessor - kReservedSharedBytes;
  held.largest_cluster = 1;
  return held;
}

int stand_in_shared_bytes(const GpuProperties& real, const GpuProperties& held, int bytes) {
  if (bytes == 0 || held.shared_bytes_per_multiprocessor == real.shared_bytes_per_multiprocessor) return bytes;
  if (bytes > held.shared_bytes_per_block) {
    throw Error(fmt::format("a kernel needs {} bytes of shared memory, and {} has {}", bytes, held.name,
                            held.shared_bytes_per_block));
  }
  const int blocks = held.shared_bytes_per_multiprocessor / round_up(bytes + kReservedSharedBytes, kSharedUnitBytes);
  return std::max(bytes, real.shared_bytes_per_multiprocessor / (blocks + 1) + 1 - kReservedSharedBytes);
}

}  // namespace welter
