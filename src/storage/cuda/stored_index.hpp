// The index that lets a GPU find the chunks of values that rest in the stored form. It holds no pointers.
#pragma once

#include "storage/cuda/stored_warp.hpp"

namespace welter::cuda {

/// A warp decodes a chunk's rows one after another, so a launch takes as long as one chunk does. These chunks have a
/// sixteenth of the values of a bundle's BF16 chunk, and cost 1% to 3% more memory.
inline constexpr std::uint32_t kRestingChunkValues = 1U << 15;

inline constexpr std::uint32_t kMapWords = sizeof(codec::FloatChunkMap) / sizeof(std::uint32_t);
inline constexpr std::uint32_t kMaskWords = (kMapWords + 31) / 32;

/// The packed bytes start with one of these for each chunk. Offsets count from their start.
struct IndexEntry {
  /// Most of a `FloatChunkMap` is zero. So this has a bit for each of its words, and then the words that are not zero.
  std::uint64_t map_offset;
  std::uint64_t stored_offset;
  std::uint64_t stored_bytes;
  std::uint64_t scratch_offset;
};

/// Where one decoding finds its memory. The scratch starts with a `StoredChunk` for each chunk.
struct RestingValues {
  const std::uint8_t* packed;
  std::uint8_t* scratch;
  std::uint8_t* out;
  std::uint32_t chunk_bytes;
  std::uint32_t chunks;
};

/// Writes one word of a chunk's `StoredChunk::map`. The call for word 0 also writes its pointers.
WELTER_HOST_DEVICE void describe_chunk(const RestingValues& values, std::uint32_t index, std::uint32_t word) {
  const IndexEntry entry = reinterpret_cast<const IndexEntry*>(values.packed)[index];
  const auto* masks = reinterpret_cast<const std::uint32_t*>(values.packed + entry.map_offset);
  std::uint32_t rank = simt::count_ones(masks[word / 32] & ((1U << word % 32) - 1));
  for (std::uint32_t before = 0; before < word / 32; ++before) rank += simt::count_ones(masks[before]);
  const std::uint32_t value = (masks[word / 32] >> word % 32 & 1) != 0 ? masks[kMaskWords + rank] : 0;

  StoredChunk& chunk = reinterpret_cast<StoredChunk*>(values.scratch)[index];
  reinterpret_cast<std::uint32_t*>(&chunk.map)[word] = value;
  if (word != 0) return;
  chunk.stored = values.packed + entry.stored_offset;
  chunk.scratch = values.scratch + entry.scratch_offset;
  chunk.out = values.out + std::uint64_t{index} * values.chunk_bytes;
  chunk.classes = nullptr;
}

}  // namespace welter::cuda
