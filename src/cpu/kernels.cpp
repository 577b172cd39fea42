#include "cpu/kernels.hpp"

#include "common/isa.hpp"

namespace welter::cpu {
namespace {

std::vector<Kernels> find_kernels() {
  std::vector<Kernels> kernels;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  if (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    kernels.push_back(avx512_kernels());
  }
  if (avx2) kernels.push_back(avx2_kernels());
#endif
  kernels.push_back(portable_kernels());
  return kernels;
}

}  // namespace

const std::vector<Kernels>& supported_kernels() {
  static const std::vector<Kernels> kernels = find_kernels();
  return kernels;
}

const Kernels& best_kernels() {
  static const Kernels& best = []() -> const Kernels& {
    std::vector<const Kernels*> supported;
    for (const Kernels& kernels : supported_kernels()) supported.push_back(&kernels);
    return kernels_named_by("WELTER_PRODUCT_ISA", supported, *supported.front());
  }();
  return best;
}

}  // namespace welter::cpu
