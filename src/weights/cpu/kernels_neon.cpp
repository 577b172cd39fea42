#include "base/simd/neon.hpp"
// The instruction set comes before the kernels.
#include "weights/cpu/decode_kernel.hpp"
#include "weights/cpu/kernels.hpp"
#include "weights/cpu/product_kernel.hpp"

namespace welter::cpu {
namespace {

struct Neon : simd::Neon {
  static constexpr int kMostTokens = 8;
  static constexpr int kAccumulators = 16;
};

}  // namespace

constinit const Kernels kNeonKernels = {Neon::kName, Neon::kIsa, ProductKernel<Neon>::run, DecodeKernel<Neon>::run};

}  // namespace welter::cpu
