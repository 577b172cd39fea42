#include "codec/dispatch.hpp"

#include "common/isa.hpp"

namespace welter::codec {

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported = {&kPortableKernels};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) supported.push_back(&kAvx2Kernels);
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2")) {
    supported.push_back(&kAvx512Kernels);
  }
#endif
  return supported;
}

const Kernels& best_kernels() {
  static const Kernels& best = kernels_named_by("WELTER_CODEC_ISA", supported_kernels(), *supported_kernels().back());
  return best;
}

}  // namespace welter::codec
