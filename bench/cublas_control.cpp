#include "cublas_control.hpp"

#include <algorithm>
#include <bit>

#include "weights/linear/cublas.hpp"

namespace welter::bench {

std::vector<std::int64_t> paddings(std::int64_t tokens) {
  std::vector<std::int64_t> counts = {tokens};
  if (tokens % 8 != 0) counts.push_back(round_up<std::int64_t>(tokens, 8));
  // While a product is bound by memory, twice the tokens cost next to nothing.
  const std::int64_t most = tokens <= 64 ? std::max<std::int64_t>(64, 2 * tokens) : tokens * 3 / 2;
  for (std::int64_t power = 16; power <= most; power *= 2) {
    if (power > counts.back()) counts.push_back(power);
  }
  return counts;
}

#ifdef WELTER_HAS_CUDA
std::vector<Trial> cublas_trials(const Row& row, const Workload& workload, const Buffer& workspace,
                                 const Queue& queue) {
  std::vector<Trial> trials;
  const Product product = workload.product(row.padded_tokens);
  for (const auto& algorithm : cublas_algorithms(workload.dense(0), product, workspace.size(), queue.device)) {
    const auto launch = [&workload, &workspace, product, algorithm, queue](int copy) {
      cublas_multiply(workload.dense(copy), product, algorithm, workspace.span(), queue);
    };
    trials.push_back({row, launch, kLibraryErrorLimit});
  }
  return trials;
}
#else
std::vector<Trial> cublas_trials(const Row& /*row*/, const Workload& /*workload*/, const Buffer& /*workspace*/,
                                 const Queue& /*queue*/) {
  return {};
}
#endif

}  // namespace welter::bench
