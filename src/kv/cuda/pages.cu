// Appending to, reading, copying and releasing the KV cache's pages: a warp for each sheet.
#include "base/cuda/launch.hpp"
#include "base/cuda/ptx/barrier.cuh"
#include "kv/cuda/kernels.hpp"
#include "kv/overflows.hpp"

namespace welter::cuda {
namespace {

constexpr int kWarps = 4;
/// Without this bound, ptxas spills registers to fit more blocks on an SM.
constexpr int kSmBlocks = 8;

template <class Operation>
__global__ void __launch_bounds__(kWarps* simt::kLanes, kSmBlocks) run_operation(const Operation operation) {
  __shared__ simt::Words<4> planes[kWarps][kv::kMostCorrectionBytes / 16];
  const int warp = threadIdx.x / simt::kLanes;
  const unsigned sheet = blockIdx.x * kWarps + warp;
  const unsigned page_sheets = operation.cache.page_sheets();
  // The wait comes first, because the next kernel may count on all that came before this one having ended.
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (sheet / page_sheets < operation.items) {
    operation(sheet / page_sheets, sheet % page_sheets, reinterpret_cast<std::byte*>(planes[warp]));
  }
}

__global__ void sweep_entries(const kv::PagedCache cache) {
  kv::sweep_pool(cache, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

}  // namespace

void sweep_pool(const kv::PagedCache& cache, const Queue& queue) {
  launch(&sweep_entries, {.grid = dim3(4 * gpu_properties(queue.device).multiprocessors), .threads = 256}, queue,
         cache);
}

template <class Operation>
void run_on_sheets(const Operation& operation, const Queue& queue) {
  LaunchShape shape{blocks_for(operation.items * operation.cache.page_sheets(), kWarps), kWarps * simt::kLanes};
  shape.pdl = takes_pdl(&run_operation<Operation>, queue.device);
  launch(&run_operation<Operation>, shape, queue, operation);
}

template void run_on_sheets(const kv::AppendOperation&, const Queue&);
template void run_on_sheets(const kv::ReadOperation&, const Queue&);
template void run_on_sheets(const kv::CopyOperation&, const Queue&);
template void run_on_sheets(const kv::OverflowOperation&, const Queue&);

}  // namespace welter::cuda
