// The KV cache's kernels, for the host to enqueue.
#pragma once

#include "kv/ranges.hpp"

namespace welter::cuda {

/// Runs one of the operations of kv/operations.hpp.
template <class Operation>
void run_on_sheets(const Operation& operation, const Queue& queue);

void sweep_pool(const kv::PagedCache& cache, const Queue& queue);

/// A warp reads its part of one key-value head over one range, for up to 8 x `tiles` of the queries that use the head.
struct AttentionSchedule {
  int tiles;
  int row_groups;  ///< The warps among which the queries of one key-value head are divided.
  int block_warps;
  int stages;  ///< Of a ring: 2 or 3.
  int shared_bytes;
  kv::Ranges ranges;
  bool may_cut;     ///< A sequence may lie in several ranges, whose results a second kernel then merges.
  bool can_append;  ///< Just one warp reads each new token's sheets, so it can also write the token.

  /// Sets `shared_bytes`, `ranges` and `may_cut`, so that the grid fills the GPU once, with `sm_blocks` blocks on each
  /// SM.
  void spread(const kv::Attention& attention, const GpuProperties& gpu, int sm_blocks, int block_bytes,
              int block_ranges);
};

/// On one SM, as far as shared memory goes.
inline int blocks_that_fit(const GpuProperties& gpu, int block_bytes) {
  const int reserved_bytes = gpu.shared_bytes_per_multiprocessor - gpu.shared_bytes_per_block;
  return gpu.shared_bytes_per_multiprocessor / (block_bytes + reserved_bytes);
}

/// Reads none of the attention's arrays.
AttentionSchedule attention_schedule(const kv::Attention& attention, const GpuProperties& gpu);

std::size_t attention_workspace_bytes(const kv::Attention& attention, const AttentionSchedule& schedule);

/// `append` has no items unless the schedule can append.
void attend(const kv::Attention& attention, const kv::AppendOperation& append, const AttentionSchedule& schedule,
            float* workspace, const Queue& queue);

// A latent head has a kernel of its own, which the functions above choose.
AttentionSchedule latent_schedule(const kv::Attention& attention, const GpuProperties& gpu);
void launch_latent(const kv::Attention& attention, const AttentionSchedule& schedule, float* workspace, bool pdl,
                   const Queue& queue);

}  // namespace welter::cuda
