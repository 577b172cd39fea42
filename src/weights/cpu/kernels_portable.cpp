#include "base/simd/portable.hpp"
// The instruction set comes before the kernels.
#include "weights/cpu/decode_kernel.hpp"
#include "weights/cpu/kernels.hpp"
#include "weights/cpu/product_kernel.hpp"

namespace welter::cpu {
namespace {

struct Portable : simd::Portable {
  static constexpr int kMostTokens = 4;
  static constexpr int kAccumulators = 8;
};

}  // namespace

constinit const Kernels kPortableKernels = {Portable::kName, Portable::kIsa, ProductKernel<Portable>::run,
                                            DecodeKernel<Portable>::run};

}  // namespace welter::cpu
