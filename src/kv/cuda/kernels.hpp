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
  int stages;  ///< The pages that a ring holds: 2 to 4.
  int shared_bytes;
  kv::Ranges ranges;
  bool may_cut;     ///< A sequence may lie in several ranges, whose results a second kernel then merges.
  bool can_append;  ///< Just one warp reads each new token's sheets, so it can also write the token.
};

/// Reads none of the attention's arrays.
AttentionSchedule attention_schedule(const kv::Attention& attention, const GpuProperties& gpu);

std::size_t attention_workspace_bytes(const kv::Attention& attention, const AttentionSchedule& schedule);

/// `append` has no items unless the schedule can append.
void attend(const kv::Attention& attention, const kv::AppendOperation& append, const AttentionSchedule& schedule,
            float* workspace, const Queue& queue);

}  // namespace welter::cuda
