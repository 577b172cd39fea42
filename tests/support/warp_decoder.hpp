// Runs the GPU's decoder of stored chunks on the CPU.
#pragma once

#include <optional>

#include "storage/codec/delta_codec.hpp"
#include "storage/codec/float_codec.hpp"
#include "storage/cuda/stored_differences.hpp"
#include "storage/cuda/stored_warp.hpp"
#include "support/floats.hpp"

namespace welter::testing {

inline std::vector<cuda::WideWord> words_for(std::size_t bytes) {
  return std::vector<cuda::WideWord>(ceil_div(bytes, sizeof(cuda::WideWord)));
}

/// Nothing if a stream is unsound. The buffers have no slack but what the loader gives, so a sanitizer sees any
/// overrun.
inline std::optional<ByteVector> decode_as_warps(Bytes stored, std::size_t original_bytes) {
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

/// The same for a difference chunk, from its base.
inline std::optional<ByteVector> apply_as_warps(Bytes stored, ByteVector values) {
  cuda::StoredDifferences chunk = {codec::map_differences(stored, values.size())};
  auto input = words_for(stored.size());
  auto scratch = words_for(cuda::scratch_bytes(chunk.map));
  std::memcpy(input.data(), stored.data(), stored.size());
  chunk.stored = reinterpret_cast<std::uint8_t*>(input.data());
  chunk.scratch = reinterpret_cast<std::uint8_t*>(scratch.data());
  chunk.out = reinterpret_cast<std::uint8_t*>(values.data());
  cuda::stored::WarpMemory memory = {};
  const cuda::StoredChunk stream = cuda::as_stream(chunk, &chunk);
  bool is_sound = cuda::stored::PlaneDecoder(stream, 1, memory).decode();
  using enum cuda::stored::Pass;
  using cuda::stored::pass_over_tile;
  for (const auto pass : {pass_over_tile<count_classes>, pass_over_tile<place_symbols>, pass_over_tile<move_values>}) {
    for (std::uint32_t tile = cuda::tile_count(chunk.map); tile-- > 0;) is_sound &= pass(chunk, tile);
  }
  return is_sound ? std::optional(values) : std::nullopt;
}

}  // namespace welter::testing
