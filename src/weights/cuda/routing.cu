// Sorting tokens by expert, and moving them to and from the sorted rows.
#include "base/cuda/ptx/barrier.cuh"
#include "weights/cuda/piece.cuh"
#include "weights/cuda/routing.hpp"

namespace welter::cuda {
namespace {

constexpr int kWarpLanes = 32;
constexpr int kSortWarps = kSortThreads / kWarpLanes;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;

/// A counting sort in which every block reads all the choices and places those of its own expert, so that blocks need
/// not communicate. Each warp takes a run of consecutive choices. They are compared as unsigned numbers, so negative
/// ones sort after every expert.
__global__ void __launch_bounds__(kSortThreads)
    sort_by_expert(const std::int32_t* choices, int count, int top_k, const RowOrder order) {
  __shared__ int earlier_in_run[kSortWarps];
  __shared__ int own_in_run[kSortWarps];
  const unsigned expert = blockIdx.x;
  const int warp = threadIdx.x / kWarpLanes;
  const int lane = threadIdx.x % kWarpLanes;
  const int run = (count + kSortThreads - 1) / kSortThreads * kWarpLanes;
  const int first = warp * run;
  const int end = min(first + run, count);

  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  int earlier = 0;
  int own = 0;
  for (int index = first + lane; index < end; index += kWarpLanes) {
    const unsigned choice = choices[index];
    earlier += choice < expert;
    own += choice == expert;
    if (expert == 0 && choice >= gridDim.x) order.places[index] = -1;
  }
  earlier = __reduce_add_sync(kWholeWarp, earlier);
  own = __reduce_add_sync(kWholeWarp, own);
  if (lane == 0) {
    earlier_in_run[warp] = earlier;
    own_in_run[warp] = own;
  }
  __syncthreads();

  static_assert(kSortWarps == kWarpLanes, "a lane reads each run's counts");
  int next = __reduce_add_sync(kWholeWarp, earlier_in_run[lane] + (lane < warp ? own_in_run[lane] : 0));
  const int last = next + own;
  if (threadIdx.x == kSortThreads - 1) order.token_ends.data()[expert] = last;
  for (int index = first + lane; next < last; index += kWarpLanes) {
    const bool is_own = index < end && static_cast<unsigned>(choices[index]) == expert;
    const unsigned lanes = __ballot_sync(kWholeWarp, is_own);
    if (is_own) {
      const int row = next + __popc(lanes & ((1U << lane) - 1));
      order.places[index] = row;
      order.sources[row] = index / top_k;
      if (order.weights != nullptr) order.scales[row] = order.weights[index];
    }
    next += __popc(lanes);
  }
}

/// Calls `visit(token, piece, pieces)` for each piece that this thread takes.
template <int Values, class Visit>
__device__ void for_each_piece(const Routes& routes, const Visit& visit) {
  const std::int64_t pieces = routes.width / Values;
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  for (std::int64_t index = std::int64_t{blockIdx.x} * kRouteThreads + threadIdx.x; index < routes.tokens * pieces;
       index += std::int64_t{gridDim.x} * kRouteThreads) {
    visit(index / pieces, index % pieces, pieces);
  }
}

__device__ bool names_a_row(const Routes& routes, std::int32_t place) {
  return place >= 0 && place < routes.tokens * routes.top_k;
}

template <int Values>
__global__ void __launch_bounds__(kRouteThreads) spread(const Routes routes, const Bf16* x, Bf16* rows) {
  for_each_piece<Values>(routes, [&](std::int64_t token, std::int64_t piece, std::int64_t pieces) {
    const Piece<Values> values = reinterpret_cast<const Piece<Values>*>(x)[token * pieces + piece];
    for (int choice = 0; choice < routes.top_k; ++choice) {
      const std::int32_t place = routes.places[token * routes.top_k + choice];
      if (names_a_row(routes, place)) reinterpret_cast<Piece<Values>*>(rows)[place * pieces + piece] = values;
    }
  });
}

template <int Values>
__global__ void __launch_bounds__(kRouteThreads)
    combine(const Routes routes, const Bf16* rows, const float* weights, Bf16* y) {
  for_each_piece<Values>(routes, [&](std::int64_t token, std::int64_t piece, std::int64_t pieces) {
    float sums[Values] = {};
    // All loads of a batch go out before the first is used, or a lone token would wait for each in turn.
    constexpr int kBatch = 8;
    for (std::int64_t first = token * routes.top_k, end = first + routes.top_k; first < end; first += kBatch) {
      std::int32_t places[kBatch];
      float scales[kBatch];
      Piece<Values> loaded[kBatch] = {};
#pragma unroll
      for (int choice = 0; choice < kBatch; ++choice) {
        places[choice] = first + choice < end ? routes.places[first + choice] : -1;
        scales[choice] = first + choice < end && weights != nullptr ? weights[first + choice] : 1;
      }
#pragma unroll
      for (int choice = 0; choice < kBatch; ++choice) {
        if (names_a_row(routes, places[choice])) {
          loaded[choice] = reinterpret_cast<const Piece<Values>*>(rows)[places[choice] * pieces + piece];
        }
      }
#pragma unroll
      for (int choice = 0; choice < kBatch; ++choice) {
        if (!names_a_row(routes, places[choice])) continue;
#pragma unroll
        for (int at = 0; at < Values; ++at) sums[at] = fmaf(loaded[choice][at], scales[choice], sums[at]);
      }
    }
    Piece<Values> rounded;
#pragma unroll
    for (int at = 0; at < Values; ++at) rounded.set(at, sums[at]);
    reinterpret_cast<Piece<Values>*>(y)[token * pieces + piece] = rounded;
  });
}

}  // namespace

KernelPointer<const std::int32_t*, int, int, RowOrder> sort_choices_kernel() { return &sort_by_expert; }

KernelPointer<Routes, const Bf16*, Bf16*> spread_tokens_kernel(bool wide) {
  return wide ? &spread<kWidePiece> : &spread<1>;
}

KernelPointer<Routes, const Bf16*, const float*, Bf16*> combine_rows_kernel(bool wide) {
  return wide ? &combine<kWidePiece> : &combine<1>;
}

}  // namespace welter::cuda
