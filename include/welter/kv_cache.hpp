// Attention's keys and values in about 12 bits each, bit for bit, and attention straight from them.
//
// On a GPU these functions only enqueue work, except `kv_pool_status`. They never allocate or synchronise, so a CUDA
// graph can capture them. Arrays are in the queue's memory, and those of BF16 start each token on a 16-byte boundary.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "welter/bf16.hpp"
#include "welter/device.hpp"

#pragma GCC visibility push(default)
namespace welter {

inline constexpr int kKvPageTokens = 16;

/// The channels of one head's keys and of its values.
struct KvHeadSize {
  int keys;
  int values;
};

/// The head size of multi-head latent attention (MLA). Such a cache holds keys alone, and a token's values are the
/// first 512 channels of its key.
inline constexpr int kKvLatentSize = 576;

/// The heads that a cache can hold.
inline constexpr std::array<KvHeadSize, 9> kKvHeadSizes{
    {{64, 64}, {80, 80}, {96, 96}, {128, 128}, {192, 192}, {192, 128}, {256, 256}, {512, 512}, {kKvLatentSize, 512}}};

/// The counts of a spill. The caller may raise `entries` in the queue's order, also between two replays of a graph.
struct KvSpillCounts {
  std::int64_t used;
  std::int64_t entries;  ///< How many entries, from the first on, are backed by memory.
};

/// One layer's cache, in memory that the caller owns. Both parts are aligned to 16 bytes and start as zeros. Either
/// may be moved, or extended with more zeros, between calls. Pages are read fastest if they are aligned to 128 bytes.
///
/// A *sheet* is one head's keys, or its values, in one page; those of over 256 channels make several sheets. A sheet
/// whose values lie too far apart takes one entry of the pool, and keeps it until its first token is written again or
/// its page is released.
struct KvCache {
  std::span<std::byte> pages;
  std::span<std::byte> pool;
  int heads = 0;      ///< Key-value heads.
  int head_size = 0;  ///< The channels of a key, from `kKvHeadSizes`.
  int layer = 0;      ///< Caches of one head size may share a pool, if each has its own number here.
  /// Lost tokens give finite values that mean nothing, and not NaN, on which a sampler may fail. The caller must then
  /// look at the pool's `refusals` before it trusts a result.
  bool hides_losses = false;
  int value_size = 0;  ///< The channels of a value. 0 takes the first that `kKvHeadSizes` lists for `head_size`.
  /// Further entries, for when the pool is fifteen sixteenths full. They start as zeros, and may lie in pinned host
  /// memory. Only the part that `spill_counts` admits is touched, so the rest may be mere address space.
  std::span<std::byte> spill = {};
  KvSpillCounts* spill_counts = nullptr;  ///< In the queue's memory, and given with `spill`.
};

std::size_t kv_page_bytes(int heads, int head_size, int value_size = 0);

/// The sheets in one page: 2 x heads, up to a head size of 256.
int kv_page_sheets(int heads, int head_size);

/// A pool that has an entry for each sheet of each page is never full.
std::size_t kv_pool_bytes(int head_size, std::int64_t entries);

struct KvPoolStatus {
  std::int64_t entries = 0;
  std::int64_t used = 0;
  std::int64_t refusals = 0;  ///< How often a sheet has found the pool full.
};

/// Waits for the queue. To avoid that, copy the pool's first 16 bytes: they are `used` and `refusals`.
KvPoolStatus kv_pool_status(const KvCache& cache, const Queue& queue);

/// New tokens. Strides count values between tokens; 0 means contiguous.
struct KvTokens {
  const Bf16* keys = nullptr;    ///< tokens x heads x head_size.
  const Bf16* values = nullptr;  ///< tokens x heads x value_size. A latent cache does not read them.
  /// Each token's page x 16 + its place in the page. A slot that is negative, or repeats the one before it, is
  /// skipped. The tokens for one page are neighbours here and in order, which only the CPU checks.
  std::span<const std::int64_t> slots;
  std::int64_t key_stride = 0;
  std::int64_t value_stride = 0;
  std::uint8_t* lost = nullptr;  ///< If given, set to 1 for each token that was not stored, and otherwise left alone.
};

/// Writing a token discards those after it in its page, so pages can be reused and drafts taken back without notice.
///
/// If the pool is full, a token is *lost*, with the rest of its page: it reads as NaN, and makes NaN of any attention
/// that sees it. Earlier tokens and other pages are unharmed. Appending it again, once there is room, repairs it.
/// A slot past the last page throws on the CPU, and loses its token on a GPU.
void kv_append(const KvCache& cache, const KvTokens& tokens, const Queue& queue);

/// Decodes pages into two arrays of pages x 16 x heads x channels. A latent cache writes only `keys`. Tokens that were
/// never written hold anything.
///
/// Here and below, a page that does not exist throws on the CPU. On a GPU it reads as NaN, and is not written.
void kv_read_pages(const KvCache& cache, std::span<const std::int32_t> pages, Bf16* keys, Bf16* values,
                   const Queue& queue);

/// Each copy gets pool entries of its own, or else is lost. `to` names no page twice, and none that is in `from`.
void kv_copy_pages(const KvCache& cache, std::span<const std::int32_t> from, std::span<const std::int32_t> to,
                   const Queue& queue);

/// Gives back the pool entries of pages whose tokens are no longer wanted. No page is named twice.
void kv_release_pages(const KvCache& cache, std::span<const std::int32_t> pages, const Queue& queue);

/// Gives back the entries of this layer that no page refers to any longer. An engine that writes to pages by other
/// means, for instance to lend them to other kinds of layer, calls this now and then. It writes to no page.
void kv_sweep_pool(const KvCache& cache, const Queue& queue);

/// An engine may take pages out of the cache by copying their bytes, and put them back at any place. The sheets that
/// overflow then need their entries too, and these three functions move those. This one sets each of the
/// pages x `kv_page_sheets` bytes of `found` to 1 if that sheet has an entry, and otherwise to 0.
void kv_find_overflows(const KvCache& cache, std::span<const std::int32_t> pages, std::uint8_t* found,
                       const Queue& queue);

/// The size of a saved entry.
std::size_t kv_overflow_bytes(int head_size);

/// `places` has a number for each sheet, like `found`: the index of its entry in `saved`, or -1 to skip it. `saved` may
/// lie in pinned host memory.
void kv_save_overflows(const KvCache& cache, std::span<const std::int32_t> pages, const std::int32_t* places,
                       std::byte* saved, const Queue& queue);

/// For pages whose bytes were just put back, before they are read or written. A sheet that finds the pool full is
/// lost. No page is named twice. The entries of what the pages held before are left for `kv_sweep_pool`.
void kv_restore_overflows(const KvCache& cache, std::span<const std::int32_t> pages, const std::int32_t* places,
                          const std::byte* saved, const Queue& queue);

/// Causal attention for the last few tokens of each sequence, whose keys and values have been appended.
struct KvAttention {
  const Bf16* queries = nullptr;  ///< Query tokens of all sequences x query_heads x head_size.
  Bf16* out = nullptr;            ///< Contiguous, with value_size channels. A query that sees no token gives zeros.
  int query_heads = 0;            ///< A multiple of the cache's heads.
  int sequences = 0;
  const std::int32_t* block_table = nullptr;  ///< sequences x table_pages. Pages outside the window are not read.
  int table_pages = 0;
  const std::int32_t* lengths = nullptr;       ///< Each sequence's tokens, those of its queries included.
  int query_tokens = 1;                        ///< For each sequence, or the most that one has.
  const std::int32_t* query_starts = nullptr;  ///< If they differ: sequences + 1 offsets into the query tokens.
  std::int64_t query_stride = 0;               ///< Values between tokens; 0 means contiguous.
  float scale = 0;                             ///< 0 means 1 / sqrt(head_size).
  int window = 0;                              ///< How many tokens a query sees, with its own; 0 means all.
  float soft_cap = 0;                          ///< If not 0, a score becomes cap x tanh(score / cap).
  const float* sinks = nullptr;                ///< If given, each query head's score for a token whose value is 0.
  /// The parts into which a GPU cuts each sequence. With 0 it divides the pages of all sequences evenly among its
  /// warps, which is fastest. With any other count, a sequence's result does not depend on the other sequences. With 1,
  /// a query's result does not depend on the other queries either.
  int splits = 0;
};

/// Depends on no pointer, and may be 0.
std::size_t kv_attention_workspace_bytes(const KvCache& cache, const KvAttention& attention, Device device);

/// Accumulates in FP32 and in a fixed order. `workspace` is aligned to 16 bytes, and its contents do not matter.
/// A sequence that is longer than the table, or names a page that does not exist, gives NaN.
void kv_attend(const KvCache& cache, const KvAttention& attention, std::span<std::byte> workspace, const Queue& queue);

/// `kv_append` and then `kv_attend`, with the same results, in one kernel where each sequence has one query token
/// and the heads are not latent. Token i belongs to query token i: its slot is that query's place in its sequence, or
/// negative. No sequence may read a page to which another one appends.
void kv_append_and_attend(const KvCache& cache, const KvTokens& tokens, const KvAttention& attention,
                          std::span<std::byte> workspace, const Queue& queue);

}  // namespace welter
#pragma GCC visibility pop
