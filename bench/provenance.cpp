#include "provenance.hpp"

#include <fmt/chrono.h>

#include <fstream>

#ifdef WELTER_HAS_CUDA
#include "base/cuda/runtime.hpp"
#include "weights/linear/cublas.hpp"
#endif

namespace welter::bench {
namespace {

std::string cpu_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "unknown";
}

}  // namespace

Provenance provenance(const Rig& rig, [[maybe_unused]] const Board& board) {
  const Device device = rig.queue().device;
  Provenance facts = {{"welter", WELTER_VERSION},
                      {"commit", WELTER_COMMIT},
                      {"date", fmt::format("{:%Y-%m-%d}", fmt::gmtime(std::time(nullptr)))},
                      {"device", device.is_cuda() ? gpu_properties(device).name : cpu_name()}};
#ifdef WELTER_HAS_CUDA
  if (device.is_cuda()) {
    const std::size_t cublas = cublas_version();
    facts.emplace_back("driver", board.driver().empty() ? "unknown" : board.driver());
    facts.emplace_back("cuda", fmt::format("{}.{}", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10));
    facts.emplace_back("cublas", fmt::format("{}.{}.{}", cublas / 10000, cublas / 100 % 100, cublas % 100));
  }
#endif
  return facts;
}

}  // namespace welter::bench
