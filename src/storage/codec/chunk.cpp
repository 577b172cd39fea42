#include "storage/codec/chunk.hpp"

#include <algorithm>
#include <array>

#include "storage/codec/delta_codec.hpp"
#include "storage/codec/dispatch.hpp"
#include "storage/codec/float_codec.hpp"
#include "storage/codec/ladder_codec.hpp"
#include "storage/codec/sample.hpp"
#include "storage/codec/zstd_codec.hpp"

namespace welter::codec {
namespace {

/// A smaller chunk goes to zstd, since the float codec's tables and states would cost more than they save.
constexpr std::size_t kFewValues = std::size_t{8} * kGroupValues;
constexpr std::size_t kProbeBytes = 32;

/// Whether the data looks like a mask, a constant or repeated rows, where zstd's matches beat any code for single
/// values. Trained weights never hold the same 32 bytes twice.
bool repeats_itself(Bytes original) {
  const std::size_t probe_offset = original.size() * 5 / 8 / kProbeBytes * kProbeBytes;
  const std::byte* probe = original.data() + probe_offset;
  // Rows usually start on multiples of the probe's size. The 128 KiB before the probe are searched.
  const std::size_t reach = std::min(probe_offset, kChunkBytes / 8);
  for (std::size_t back = kProbeBytes; back <= reach; back += kProbeBytes) {
    if (std::memcmp(probe - back, probe, kProbeBytes) == 0) return true;
  }
  return false;
}

/// The width of the floats that these bytes seem to be, or 0. A float's last byte, with the exponent, has a histogram
/// unlike those of the others.
std::uint32_t guess_float_bytes(Bytes original) {
  std::array<std::array<int, kAlphabet>, 4> counts = {};
  const std::size_t words = sample<std::uint32_t>(original, 2048, [&](std::uint32_t word) {
    for (int byte = 0; byte < 4; ++byte) ++counts[byte][word >> 8 * byte & 0xff];
  });
  const auto are_unlike = [&](int left, int right) {
    std::size_t distance = 0;
    for (int symbol = 0; symbol < kAlphabet; ++symbol)
      distance += std::abs(counts[left][symbol] - counts[right][symbol]);
    return distance > words;
  };
  return are_unlike(1, 3) ? 4 : are_unlike(0, 1) ? 2 : 0;
}

/// The smallest encoding of the chunk that has been found so far.
struct Best {
  Chunk chunk;

  void consider(Codec codec, Bytes stored) {
    if (stored.size() < chunk.stored.size()) chunk = {codec, stored};
  }
};

/// Whether a codec could come near `best`, to judge by what it makes of a few runs from all over the chunk.
template <class Encode>
bool may_compete(Bytes original, const Best& best, Encode encode) {
  constexpr std::size_t kRuns = 16;
  constexpr std::size_t kRunBytes = 1024;
  if (original.size() < 4 * kRuns * kRunBytes) return true;
  thread_local std::array<std::vector<std::byte>, 2> buffers;
  const MutableBytes runs = scratch_of(buffers[0], kRuns * kRunBytes);
  for (std::size_t run = 0; run < kRuns; ++run) {
    std::copy_n(&original[original.size() / kRunBytes * run / kRuns * kRunBytes], kRunBytes, &runs[run * kRunBytes]);
  }
  encode(runs, buffers[1]);
  return 9 * buffers[1].size() * original.size() < 10 * best.chunk.stored.size() * runs.size();
}

void consider_alone(Bytes original, const Contents& contents, Best& best) {
  thread_local std::vector<std::byte> as_floats;
  thread_local std::vector<std::byte> as_ladders;
  thread_local std::vector<std::byte> as_zstd;
  const std::uint32_t float_bytes = contents.is_unknown ? guess_float_bytes(original) : contents.float_bytes;
  const std::size_t values = float_bytes == 0 ? 0 : original.size() / float_bytes;
  const auto floats = [&](Bytes bytes, std::vector<std::byte>& out) {
    encode_floats(best_kernels(), bytes, float_bytes, out);
  };
  if (values >= kGroupValues && (best.chunk.codec == Codec::raw || may_compete(original, best, floats))) {
    floats(original, as_floats);
    best.consider(Codec::floats, as_floats);
  }
  // A GPU cannot decode ladders, so they are used only where they save enough to be worth the host's time.
  if (may_fit_ladders(original, contents) && encode_ladders(best_kernels(), original, contents, as_ladders) &&
      (best.chunk.codec != Codec::floats || as_ladders.size() < best.chunk.stored.size() / 16 * 15)) {
    best.consider(Codec::ladders, as_ladders);
  }
  // Integers and text can look like floats, so zstd is tried on them too.
  if (values < kFewValues || repeats_itself(original) ||
      (contents.is_unknown && may_compete(original, best, encode_zstd))) {
    encode_zstd(original, as_zstd);
    best.consider(Codec::zstd, as_zstd);
  }
}

}  // namespace

Chunk encode_chunk(Bytes original, const Contents& contents, Bytes base) {
  if (!base.empty() && text_of(base) == text_of(original)) return {Codec::unchanged, {}};
  Best best = {{Codec::raw, original}};
  if (!base.empty() && contents.float_bytes != 0 && original.size() >= kLanes * contents.float_bytes) {
    thread_local std::vector<std::byte> as_differences;
    encode_differences(best_kernels(), original, base, contents, as_differences);
    best.consider(Codec::differences, as_differences);
  }
  consider_alone(original, contents, best);
  return best.chunk;
}

void decode_chunk(const Chunk& chunk, MutableBytes original, Bytes base) {
  expect(!needs_base(chunk.codec) || base.size() == original.size(), "a chunk needs a base, and has none");
  switch (chunk.codec) {
    case Codec::raw:
      expect(chunk.stored.size() == original.size(), "a raw chunk has the wrong size");
      std::ranges::copy(chunk.stored, original.begin());
      return;
    case Codec::zstd:
      return decode_zstd(chunk.stored, original);
    case Codec::floats:
      return decode_floats(best_kernels(), chunk.stored, original);
    case Codec::ladders:
      return decode_ladders(best_kernels(), chunk.stored, original);
    case Codec::unchanged:
      expect(chunk.stored.empty(), "an unchanged chunk has bytes");
      if (base.data() != original.data()) std::ranges::copy(base, original.begin());
      return;
    case Codec::differences:
      return decode_differences(best_kernels(), chunk.stored, base, original);
  }
  throw Damaged("a chunk's codec is unknown");
}

}  // namespace welter::codec
