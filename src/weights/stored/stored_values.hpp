// Floats of any type that rest in memory in the `stored` layout, and are decoded for each use.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>

#include "welter/device.hpp"

#pragma GCC visibility push(default)
namespace welter {

struct StoredInfo {
  int value_bytes = 0;
  std::int64_t original_bytes = 0;
  std::int64_t packed_bytes = 0;
  std::array<int, 4> table_bytes{};  ///< For each byte of a value. It is 0 for a byte that is kept as it is.
  int max_chunk_bytes = 0;
};

/// `info.packed_bytes` at `data`, aligned to 16 bytes. A plain copy moves them between devices.
struct StoredView {
  StoredInfo info;
  const std::byte* data = nullptr;
};

/// Packs one or more values of 1, 2 or 4 bytes, which are on the queue's device and aligned to 16 bytes. Calls
/// `allocate` once, for memory on that device, and waits for the queue. Every device gives the same bytes.
StoredView encode_stored(std::span<const std::byte> original, int value_bytes,
                         const std::function<std::byte*(std::size_t bytes)>& allocate, const Queue& queue);

/// Writes the values to `out`, which is aligned to 16 bytes. It never allocates or synchronises.
void decode_stored(const StoredView& values, std::byte* out, const Queue& queue);

}  // namespace welter
#pragma GCC visibility pop
