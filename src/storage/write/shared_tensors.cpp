#include "storage/write/shared_tensors.hpp"

#include <array>

#include "storage/codec/dispatch.hpp"

namespace welter::storage {
namespace {

/// A file that shares a tensor cannot stand alone, so it must save this much.
constexpr std::uint64_t kSmallestSharedBytes = 1 << 15;

std::uint64_t checksum_of(const std::vector<std::uint64_t>& checksums) {
  return codec::checksum(std::as_bytes(std::span(checksums)));
}

}  // namespace

bool have_same_bytes(const Source& left, std::uint64_t left_offset, const Source& right, std::uint64_t right_offset,
                     std::uint64_t bytes, Work& work) {
  std::atomic<bool> same = true;
  work.for_each(chunk_count(bytes), [&](std::size_t chunk) {
    thread_local std::array<std::vector<std::byte>, 2> scratch;
    if (!same) return;
    const std::uint64_t at = chunk * codec::kChunkBytes;
    const std::uint64_t step = original_chunk_bytes(bytes, chunk);
    if (text_of(left.view(left_offset + at, step, scratch[0])) !=
        text_of(right.view(right_offset + at, step, scratch[1]))) {
      same = false;
    }
    work.advance(0);
  });
  return same;
}

void SharedTensors::add(const std::string& path, std::uint64_t source_offset, const Segment& segment,
                        std::span<const ChunkEntry> chunks) {
  if (segment.kind != Segment::Kind::blob || segment.stored_bytes < kSmallestSharedBytes) return;
  std::vector<std::uint64_t> checksums;
  for (const ChunkEntry& chunk : chunks) checksums.push_back(chunk.checksums.original);
  const Segment shared = {.kind = Segment::Kind::shared,
                          .place = {path, segment.stored_offset, segment.stored_bytes, segment.checksums[0]},
                          .base_tensor = segment.base_tensor};
  first_chunks_.emplace(segment.original_bytes, checksums[0]);
  by_all_chunks_.try_emplace({segment.original_bytes, checksum_of(checksums)}, Stored{shared, source_offset});
}

const Segment* SharedTensors::find(const Source& source, std::uint64_t offset, std::uint64_t bytes, Work& work) const {
  const auto checksum_of_chunk = [&](std::uint64_t chunk) {
    thread_local std::vector<std::byte> scratch;
    work.advance(0);
    return codec::checksum(
        source.view(offset + chunk * codec::kChunkBytes, original_chunk_bytes(bytes, chunk), scratch));
  };
  // Most tensors are ruled out by their size, and nearly all others by their first chunk.
  const auto same_size = first_chunks_.lower_bound({bytes, 0});
  if (same_size == first_chunks_.end() || same_size->first != bytes) return nullptr;
  std::vector<std::uint64_t> checksums(chunk_count(bytes), checksum_of_chunk(0));
  if (!first_chunks_.contains({bytes, checksums[0]})) return nullptr;
  work.for_each(checksums.size() - 1, [&](std::size_t later) { checksums[1 + later] = checksum_of_chunk(1 + later); });

  const auto found = by_all_chunks_.find({bytes, checksum_of(checksums)});
  if (found == by_all_chunks_.end()) return nullptr;
  const Stored& stored = found->second;
  const bool is_same =
      !open_ || have_same_bytes(*open_(stored.segment.place.path), stored.source_offset, source, offset, bytes, work);
  return is_same ? &stored.segment : nullptr;
}

}  // namespace welter::storage
