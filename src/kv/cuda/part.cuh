// The part of a page that one warp of the attention kernel reads.
#pragma once

#include "kv/sheets.hpp"

namespace welter::cuda {

/// A sheet in shared memory, and the plane into which the warp has expanded its corrections.
struct ExpandedSheet : kv::Sheet<const std::byte> {
  std::byte* plane;
};

/// Expands the corrections of two sheets over zeros, and returns the first token that either has lost.
__device__ __forceinline__ int expand_corrections(const ExpandedSheet& first, const ExpandedSheet& second,
                                                  const kv::OverflowPool& pool) {
  // Half the lanes take each sheet's patches, two each. Most of them find none.
  const bool has_second = threadIdx.x % simt::kLanes / 4 >= 4;
  const kv::SheetShape mine = has_second ? second.shape : first.shape;
  const int pair = threadIdx.x % (simt::kLanes / 2);
  const bool has_pair = 2 * pair < (has_second ? second.shape.patches() : first.shape.patches());
  const simt::Word patches = has_pair ? simt::load<simt::Word>(has_second ? second.patches : first.patches, pair) : 0;
  if ((simt::load<int>(first.link) | simt::load<int>(second.link)) != 0) {
    const int first_lost = kv::expand_corrections(first, pool, first.plane);
    return min(first_lost, kv::expand_corrections(second, pool, second.plane));
  }
  if (patches != 0) {
    kv::apply_patch(patches & 0xffff, mine, has_second ? second.plane : first.plane);
    kv::apply_patch(patches >> 16, mine, has_second ? second.plane : first.plane);
  }
  return kv::kPageTokens;
}

/// A warp reads one slice of the head, from a ring of its own.
template <int KeyChannels, int ValueChannels>
struct PagePart {
  WELTER_HOST_DEVICE static constexpr kv::HeadShape head() { return {KeyChannels, ValueChannels}; }

  static constexpr int kHeadWarps = head().slices();  ///< The warps among which a head's channels are divided.
  static constexpr int kKeyChannels = head().sheet_shape(0).channels;
  static constexpr int kValueChannels = head().sheet_shape(1).channels;
  static constexpr int kPlaneBytes =
      head().sheet_shape(0).correction_bytes() + head().sheet_shape(1).correction_bytes();

  ExpandedSheet keys;
  ExpandedSheet values;

  __device__ __forceinline__ PagePart(const std::byte* stage, std::byte* planes)
      : keys{head().sheet(stage, 0), planes}, values{head().sheet(stage, 1), planes + keys.shape.correction_bytes()} {}

  /// Returns the first token that is lost.
  __device__ __forceinline__ int expand(const kv::OverflowPool& pool) const {
    return expand_corrections(keys, values, pool);
  }

  /// Makes the planes ready for the next page.
  __device__ __forceinline__ void clear() const { kv::clear_plane(keys.plane, kPlaneBytes); }
};

}  // namespace welter::cuda
