// The KV cache's kernels, for the host to enqueue.
#pragma once

#include "kv/parts.hpp"

namespace welter::cuda {

/// For the jobs of cache_jobs.hpp.
template <class Job>
void run_on_sheets(const Job& job, const Queue& queue);

/// A block has one key-value head of one part of a sequence, and up to 8 x `tiles` of the queries that share it.
struct AttentionSchedule {
  int tiles;
  int warps;   ///< At most 8.
  int stages;  ///< The pages that a warp holds: 2 to 4.
  kv::Cutter cutter;
};

/// Reads none of the job's arrays.
AttentionSchedule attention_schedule(const kv::AttentionJob& job, const GpuProperties& gpu);

std::size_t attention_workspace_bytes(const kv::AttentionJob& job, const AttentionSchedule& schedule);

void attend(const kv::AttentionJob& job, const AttentionSchedule& schedule, float* workspace, const Queue& queue);

}  // namespace welter::cuda
