#include "codec/chunk.hpp"

#include <algorithm>

#include "codec/dispatch.hpp"
#include "codec/float_codec.hpp"
#include "codec/zstd_codec.hpp"

namespace welter::codec {
namespace {

/// Below this, the float codec's fixed cost is more than zstd leaves behind.
constexpr std::size_t kFewValues = std::size_t{8} * kGroupValues;
constexpr std::size_t kProbeBytes = 32;

/// Whether the data looks like a mask, a constant or repeated rows, where zstd's matches beat any code for single
/// values. Trained weights never hold the same 32 bytes twice.
bool repeats_itself(Bytes original) {
  const std::size_t probe_offset = original.size() * 5 / 8 / kProbeBytes * kProbeBytes;
  const std::byte* probe = original.data() + probe_offset;
  // Rows start on multiples of the probe's size, as a rule. The nearest 128 KiB before it are searched.
  const std::size_t reach = std::min(probe_offset, kChunkBytes / 8);
  for (std::size_t back = kProbeBytes; back <= reach; back += kProbeBytes) {
    if (std::memcmp(probe - back, probe, kProbeBytes) == 0) return true;
  }
  return false;
}

}  // namespace

Chunk encode_chunk(Bytes original, std::uint32_t float_bytes) {
  thread_local std::vector<std::byte> as_floats;
  thread_local std::vector<std::byte> as_zstd;
  Chunk best = {Codec::raw, original};
  const auto consider = [&](Codec codec, Bytes stored) {
    if (stored.size() < best.stored.size()) best = {codec, stored};
  };
  const std::size_t values = float_bytes == 0 ? 0 : original.size() / float_bytes;
  if (values >= kGroupValues) {
    encode_floats(best_kernels(), original, float_bytes, as_floats);
    consider(Codec::floats, as_floats);
  }
  if (values < kFewValues || repeats_itself(original)) {
    encode_zstd(original, as_zstd);
    consider(Codec::zstd, as_zstd);
  }
  return best;
}

void decode_chunk(const Chunk& chunk, MutableBytes original) {
  switch (chunk.codec) {
    case Codec::raw:
      expect(chunk.stored.size() == original.size(), "a raw chunk has the wrong size");
      std::ranges::copy(chunk.stored, original.begin());
      return;
    case Codec::zstd:
      return decode_zstd(chunk.stored, original);
    case Codec::floats:
      return decode_floats(best_kernels(), chunk.stored, original);
  }
  throw Damaged("a chunk's codec is unknown");
}

}  // namespace welter::codec
