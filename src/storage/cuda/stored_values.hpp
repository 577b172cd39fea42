// Floats of any type that rest in memory in the stored form, and are decoded for each use.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "welter/device.hpp"

#pragma GCC visibility push(default)
namespace welter {

struct StoredInfo {
  std::int64_t value_bytes = 0;
  std::int64_t original_bytes = 0;
  std::int64_t packed_bytes = 0;
  std::int64_t scratch_bytes = 0;  ///< What a GPU needs to decode it.
};

/// `info.packed_bytes` at `data`, aligned to 16 bytes. A plain copy moves them between devices.
struct StoredView {
  StoredInfo info;
  const std::byte* data = nullptr;
};

/// Packs one or more values of 1, 2 or 4 bytes on the host. Calls `allocate` once, for host memory.
StoredView encode_stored(std::span<const std::byte> original, int value_bytes,
                         const std::function<std::byte*(std::size_t bytes)>& allocate, int threads);

/// Writes the values to `out`. Only a GPU uses `scratch`. Both are aligned to 16 bytes. It never allocates device
/// memory or synchronises.
void decode_stored(const StoredView& values, std::byte* out, std::byte* scratch, const Queue& queue);

}  // namespace welter
#pragma GCC visibility pop
