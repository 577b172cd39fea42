#include "base/simd/avx2.hpp"
// The instruction set comes before the kernels.
#include "weights/cpu/decode_kernel.hpp"
#include "weights/cpu/kernels.hpp"
#include "weights/cpu/product_kernel.hpp"

namespace welter::cpu {
namespace {

struct Avx2 : simd::Avx2 {
  static constexpr int kMostTokens = 4;
  static constexpr int kAccumulators = 8;
};

}  // namespace

constinit const Kernels kAvx2Kernels = {Avx2::kName, Avx2::kIsa, ProductKernel<Avx2>::run, DecodeKernel<Avx2>::run};

}  // namespace welter::cpu
