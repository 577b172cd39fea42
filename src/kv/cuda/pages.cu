// Appending to, reading, copying and releasing the KV cache's pages: a warp for each sheet.
#include "base/cuda/launch.hpp"
#include "base/cuda/ptx/barrier.cuh"
#include "kv/cuda/kernels.hpp"

namespace welter::cuda {
namespace {

constexpr int kWarps = 4;

template <class Job>
__global__ void __launch_bounds__(kWarps* simt::kLanes) run_job(const Job job) {
  __shared__ simt::Words<4> planes[kWarps][kv::kMostCorrectionBytes / 16];
  const int warp = threadIdx.x / simt::kLanes;
  const unsigned sheet = blockIdx.x * kWarps + warp;
  const unsigned page_sheets = job.cache.page_sheets();
  // In this order, since blocks of attention that started beside an earlier kernel would crowd the SMs freed first.
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (sheet / page_sheets < job.items) {
    job(sheet / page_sheets, sheet % page_sheets, reinterpret_cast<std::byte*>(planes[warp]));
  }
}

}  // namespace

template <class Job>
void run_on_sheets(const Job& job, const Queue& queue) {
  LaunchShape shape{blocks_for(job.items * job.cache.page_sheets(), kWarps), kWarps * simt::kLanes};
  shape.pdl = takes_pdl(&run_job<Job>, queue.device);
  launch(&run_job<Job>, shape, queue, job);
}

template void run_on_sheets(const kv::AppendJob&, const Queue&);
template void run_on_sheets(const kv::ReadJob&, const Queue&);
template void run_on_sheets(const kv::CopyJob&, const Queue&);

}  // namespace welter::cuda
