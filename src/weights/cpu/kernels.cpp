#include "weights/cpu/kernels.hpp"

#include "base/simd/dispatch.hpp"

namespace welter::cpu {

std::vector<const Kernels*> supported_kernels() {
#ifdef __x86_64__
  return simd::supported<Kernels>({&kPortableKernels, &kAvx2Kernels, &kAvx512Kernels});
#elif defined(__aarch64__)
  return simd::supported<Kernels>({&kPortableKernels, &kNeonKernels});
#else
  return {&kPortableKernels};
#endif
}

const Kernels& best_kernels() {
  static const Kernels* const best = &simd::choose("WELTER_PRODUCT_ISA", supported_kernels());
  return *best;
}

}  // namespace welter::cpu
