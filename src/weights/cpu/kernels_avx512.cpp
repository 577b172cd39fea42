#include "base/simd/avx512.hpp"
// The instruction set comes before the kernels.
#include "weights/cpu/decode_kernel.hpp"
#include "weights/cpu/kernels.hpp"
#include "weights/cpu/product_kernel.hpp"

namespace welter::cpu {
namespace {

struct Avx512 : simd::Avx512 {
  static constexpr int kMostTokens = 8;
  static constexpr int kAccumulators = 16;
};

}  // namespace

constinit const Kernels kAvx512Kernels = {Avx512::kName, Avx512::kIsa, ProductKernel<Avx512>::run,
                                          DecodeKernel<Avx512>::run};

}  // namespace welter::cpu
