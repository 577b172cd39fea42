#include "weights/linear/norm.hpp"

#include <fmt/core.h>

#include <cmath>
#include <initializer_list>

#include "base/bf16.hpp"
#include "base/gpu.hpp"
#include "welter/error.hpp"

#ifdef WELTER_HAS_CUDA
#include "base/cuda/launch.hpp"
#endif

namespace welter {

void add_rms_norm(const ResidualNorm& norm, const Queue& queue) {
  require_supported(queue.device);
  const auto& [x, residual, weight, y, sum, tokens, width, epsilon] = norm;
  if (tokens < 0 || tokens > 1 << 30 || width < 1 || width > kMostNormWidth || width % 8 != 0) {
    throw Error(fmt::format("cannot norm {} tokens of {} values: the width must be a multiple of 8, up to {}", tokens,
                            width, kMostNormWidth));
  }
  for (const Bf16* array : std::initializer_list<const Bf16*>{x, residual, weight, y, sum}) {
    if (reinterpret_cast<std::uintptr_t>(array) % 16 != 0) throw Error("a norm's arrays must be aligned to 16 bytes");
  }
#ifdef WELTER_HAS_CUDA
  if (queue.device.is_cuda() && tokens > 0) {
    const auto kernel = cuda::add_rms_norm_kernel();
    const int threads = round_up(ceil_div(static_cast<int>(width), cuda::kNormThreadValues), 32);
    return cuda::launch(
        kernel,
        {.grid = static_cast<unsigned>(tokens), .threads = threads, .pdl = cuda::takes_pdl(kernel, queue.device)},
        queue, norm);
  }
#endif
  for (std::int64_t first = 0; first < tokens * width; first += width) {
    const auto added = [&](std::int64_t at) { return to_float(norm.x[at]) + to_float(norm.residual[at]); };
    double squares = 0;
    for (std::int64_t at = first; at < first + width; ++at) squares += added(at) * added(at);
    const auto scale = static_cast<float>(1 / std::sqrt(squares / static_cast<double>(width) + epsilon));
    for (std::int64_t at = first; at < first + width; ++at) {
      const float value = added(at);
      sum[at] = to_bf16(value);
      y[at] = to_bf16(value * scale * to_float(weight[at - first]));
    }
  }
}

}  // namespace welter
