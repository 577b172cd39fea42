#include "welter/routing.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/bf16.hpp"
#include "base/gpu.hpp"
#include "welter/error.hpp"

#ifdef WELTER_HAS_CUDA
#include "base/cuda/launch.hpp"
#include "weights/cuda/routing.hpp"
#endif

namespace welter {
namespace {

constexpr std::int64_t kMostRows = 1 << 30;

/// The number of rows, which is 0 if there is nothing to do.
std::int64_t checked_rows(const Routes& routes, const Queue& queue) {
  require_supported(queue.device);
  const auto& [places, tokens, top_k, width] = routes;
  if (tokens < 0 || top_k < 1 || top_k > kMostRows / std::max<std::int64_t>(tokens, 1) || width < 1 ||
      width > kMaxFeatures) {
    throw Error(fmt::format("cannot route {} tokens of {} values to {} experts each", tokens, width, top_k));
  }
  return tokens * top_k;
}

#ifdef WELTER_HAS_CUDA
bool is_wide(const Routes& routes, const Bf16* from, const Bf16* to) {
  const auto addresses = reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to);
  return routes.width % cuda::kWidePiece == 0 && addresses % (cuda::kWidePiece * sizeof(Bf16)) == 0;
}

template <class Kernel, class... Arguments>
void launch_over_pieces(Kernel kernel, bool wide, const Queue& queue, const Routes& routes, Arguments... arguments) {
  const std::int64_t pieces = routes.tokens * routes.width / (wide ? cuda::kWidePiece : 1);
  const cuda::LaunchShape shape{.grid = cuda::blocks_for(pieces, cuda::kRouteThreads),
                                .threads = cuda::kRouteThreads,
                                .pdl = cuda::takes_pdl(kernel, queue.device)};
  cuda::launch(kernel, shape, queue, routes, arguments...);
}
#endif

}  // namespace

void sort_choices(std::span<const std::int32_t> choices, int top_k, const RowOrder& order, const Queue& queue) {
  require_supported(queue.device);
  const auto& [token_ends, places, sources, weights, scales] = order;
  const std::size_t experts = token_ends.size();
  if (experts == 0 || experts > kMaxFeatures || choices.size() > kMostRows || top_k < 1) {
    throw Error(fmt::format("cannot sort {} choices of {} experts, {} to a token", choices.size(), experts, top_k));
  }
#ifdef WELTER_HAS_CUDA
  if (queue.device.is_cuda()) {
    const auto kernel = cuda::sort_choices_kernel();
    const cuda::LaunchShape shape{.grid = static_cast<unsigned>(experts),
                                  .threads = cuda::kSortThreads,
                                  .pdl = cuda::takes_pdl(kernel, queue.device)};
    return cuda::launch(kernel, shape, queue, choices.data(), static_cast<int>(choices.size()), top_k, order);
  }
#endif
  const auto is_here = [&](std::int32_t choice) { return static_cast<std::uint32_t>(choice) < experts; };
  std::ranges::fill(token_ends, 0);
  for (const std::int32_t choice : choices) {
    if (is_here(choice)) ++token_ends[choice];
  }
  // Each expert's start, which placing its choices moves to its end.
  std::exclusive_scan(token_ends.begin(), token_ends.end(), token_ends.begin(), 0);
  for (std::size_t index = 0; index < choices.size(); ++index) {
    places[index] = is_here(choices[index]) ? token_ends[choices[index]]++ : -1;
    if (places[index] < 0) continue;
    sources[places[index]] = static_cast<std::int32_t>(index / top_k);
    if (weights != nullptr) scales[places[index]] = weights[index];
  }
}

void spread_tokens(const Routes& routes, const Bf16* x, Bf16* rows, const Queue& queue) {
  const std::int64_t count = checked_rows(routes, queue);
#ifdef WELTER_HAS_CUDA
  if (queue.device.is_cuda() && count > 0) {
    const bool wide = is_wide(routes, x, rows);
    return launch_over_pieces(cuda::spread_tokens_kernel(wide), wide, queue, routes, x, rows);
  }
#endif
  for (std::int64_t choice = 0; choice < count; ++choice) {
    if (const std::int32_t place = routes.places[choice]; place >= 0 && place < count) {
      std::copy_n(x + choice / routes.top_k * routes.width, routes.width, rows + place * routes.width);
    }
  }
}

void combine_rows(const Routes& routes, const Bf16* rows, const float* weights, Bf16* y, const Queue& queue) {
  const std::int64_t count = checked_rows(routes, queue);
#ifdef WELTER_HAS_CUDA
  if (queue.device.is_cuda() && count > 0) {
    const bool wide = is_wide(routes, rows, y);
    return launch_over_pieces(cuda::combine_rows_kernel(wide), wide, queue, routes, rows, weights, y);
  }
#endif
  for (std::int64_t token = 0; token < routes.tokens; ++token) {
    for (std::int64_t column = 0; column < routes.width; ++column) {
      float sum = 0;
      for (std::int64_t choice = token * routes.top_k; choice < (token + 1) * routes.top_k; ++choice) {
        if (const std::int32_t place = routes.places[choice]; place >= 0 && place < count) {
          sum = std::fma(to_float(rows[place * routes.width + column]), weights != nullptr ? weights[choice] : 1, sum);
        }
      }
      y[token * routes.width + column] = to_bf16(sum);
    }
  }
}

}  // namespace welter
