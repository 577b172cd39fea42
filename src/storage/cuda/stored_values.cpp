#include "storage/cuda/stored_values.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "base/gpu.hpp"
#include "base/work.hpp"
#include "storage/codec/dispatch.hpp"
#include "storage/codec/float_codec.hpp"
#include "storage/cuda/stored_decode.hpp"

namespace welter {
namespace {

using cuda::IndexEntry;
using cuda::WideWord;

std::size_t chunk_bytes(const StoredInfo& info) { return cuda::kRestingChunkValues * info.value_bytes; }

std::size_t chunk_count(const StoredInfo& info) {
  return ceil_div<std::size_t>(info.original_bytes, chunk_bytes(info));
}

template <class Byte>
std::span<Byte> chunk_of(Byte* values, const StoredInfo& info, std::size_t index) {
  const std::size_t start = index * chunk_bytes(info);
  return {values + start, std::min<std::size_t>(chunk_bytes(info), info.original_bytes - start)};
}

/// The codec takes at least one group of values.
bool is_verbatim(std::size_t bytes, const StoredInfo& info) {
  return std::cmp_less(bytes, codec::kGroupValues * info.value_bytes);
}

struct EncodedChunk {
  std::vector<std::uint32_t> map;  // As `IndexEntry::map_offset` describes it.
  std::vector<std::byte> stored;
  std::size_t scratch_bytes = 0;
};

EncodedChunk encode_chunk(Bytes original, const StoredInfo& info) {
  EncodedChunk chunk{std::vector<std::uint32_t>(cuda::kMaskWords), {}};
  codec::FloatChunkMap map;
  if (is_verbatim(original.size(), info)) {
    chunk.stored.assign(original.begin(), original.end());
    map.rest_bytes = original.size();
  } else {
    thread_local std::vector<std::byte> roomy;
    codec::encode_floats(codec::best_kernels(), original, info.value_bytes, roomy);
    chunk.stored = roomy;
    map = codec::map_floats(chunk.stored, original.size());
  }
  chunk.scratch_bytes = cuda::scratch_offset(map, 1 + codec::kMaxTailPlanes);
  const auto words = std::bit_cast<std::array<std::uint32_t, cuda::kMapWords>>(map);
  for (std::uint32_t word = 0; word < words.size(); ++word) {
    if (words[word] == 0) continue;
    chunk.map[word / 32] |= 1U << word % 32;
    chunk.map.push_back(words[word]);
  }
  return chunk;
}

}  // namespace

StoredView encode_stored(Bytes original, int value_bytes, const std::function<std::byte*(std::size_t)>& allocate,
                         int threads) {
  if ((value_bytes != 1 && value_bytes != 2 && value_bytes != 4) || original.empty() ||
      original.size() % value_bytes != 0) {
    throw Error(fmt::format("the stored form takes one or more values of 1, 2 or 4 bytes, not {} bytes in values of {}",
                            original.size(), value_bytes));
  }
  StoredInfo info{value_bytes, std::ssize(original)};
  const Work work({.threads = threads});
  std::vector<EncodedChunk> chunks(chunk_count(info));
  work.for_each(chunks.size(),
                [&](std::size_t at) { chunks[at] = encode_chunk(chunk_of(original.data(), info, at), info); });

  std::vector<IndexEntry> index;
  std::size_t end = chunks.size() * sizeof(IndexEntry);
  std::size_t scratch_end = round_up(chunks.size() * sizeof(cuda::StoredChunk) + sizeof(int), sizeof(WideWord));
  for (const EncodedChunk& chunk : chunks) {
    index.push_back({end, end + std::span(chunk.map).size_bytes(), chunk.stored.size(), scratch_end});
    end = round_up(index.back().stored_offset + chunk.stored.size(), sizeof(WideWord));
    scratch_end += chunk.scratch_bytes;
  }
  info.packed_bytes = static_cast<std::int64_t>(end);
  info.scratch_bytes = static_cast<std::int64_t>(scratch_end);

  std::byte* packed = allocate(end);
  std::ranges::copy(std::as_bytes(std::span(index)), packed);
  work.for_each(chunks.size(), [&](std::size_t at) {
    std::ranges::copy(std::as_bytes(std::span(chunks[at].map)), packed + index[at].map_offset);
    std::byte* padding = std::ranges::copy(chunks[at].stored, packed + index[at].stored_offset).out;
    std::fill(padding, packed + (at + 1 < index.size() ? index[at + 1].map_offset : end), std::byte{});
  });
  return {info, packed};
}

void decode_stored(const StoredView& values, std::byte* out, [[maybe_unused]] std::byte* scratch, const Queue& queue) {
  const StoredInfo& info = values.info;
  if (queue.device.is_cuda()) {
    require_supported(queue.device);
    if constexpr (cuda::kBuilt) {
      cuda::decode_resting(
          {reinterpret_cast<const std::uint8_t*>(values.data), reinterpret_cast<std::uint8_t*>(scratch),
           reinterpret_cast<std::uint8_t*>(out), static_cast<std::uint32_t>(chunk_bytes(info)),
           static_cast<std::uint32_t>(chunk_count(info))},
          queue);
    }
    return;
  }
  Work({.threads = queue.threads}).for_each(chunk_count(info), [&](std::size_t at) {
    const IndexEntry& entry = reinterpret_cast<const IndexEntry*>(values.data)[at];
    const Bytes stored(values.data + entry.stored_offset, entry.stored_bytes);
    const MutableBytes original = chunk_of(out, info, at);
    if (is_verbatim(original.size(), info)) {
      std::ranges::copy(stored, original.begin());
    } else {
      codec::decode_floats(codec::best_kernels(), stored, original);
    }
  });
}

}  // namespace welter
