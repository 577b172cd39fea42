// Runs the GPU's decoder of stored chunks on the CPU.
#pragma once

#include <optional>

#include "codec/float_codec.hpp"
#include "cuda/stored_warp.hpp"
#include "support/floats.hpp"

namespace welter::testing {

/// Nothing if a stream is unsound. The buffers have no slack but what the loader gives, so a sanitizer sees any
/// overrun.
inline std::optional<ByteVector> decode_as_warps(codec::Bytes stored, std::size_t original_bytes) {
  const auto words_for = [](std::size_t bytes) {
    return std::vector<cuda::WideWord>(ceil_div(bytes, sizeof(cuda::WideWord)));
  };
  cuda::StoredChunk chunk = {codec::map_floats(stored, original_bytes)};
  auto input = words_for(stored.size());
  auto scratch = words_for(cuda::scratch_offset(chunk.map, 1 + codec::kMaxTailPlanes));
  ByteVector original(original_bytes);
  std::memcpy(input.data(), stored.data(), stored.size());
  chunk.stored = reinterpret_cast<std::uint8_t*>(input.data());
  chunk.scratch = reinterpret_cast<std::uint8_t*>(scratch.data());
  chunk.out = reinterpret_cast<std::uint8_t*>(original.data());
  bool is_sound = true;
  for (int plane = 0; plane <= codec::kMaxTailPlanes; ++plane) {
    cuda::stored::WarpMemory memory = {};
    if (chunk.map.planes[plane].level_count > 0) is_sound &= cuda::stored::PlaneDecoder(chunk, plane, memory).decode();
  }
  constexpr std::uint32_t kThreads = 96;
  for (std::uint32_t thread = 0; thread < kThreads; ++thread) cuda::stored::join_values(chunk, thread, kThreads);
  return is_sound ? std::optional(original) : std::nullopt;
}

}  // namespace welter::testing
