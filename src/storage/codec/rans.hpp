// Streams of byte symbols, coded in levels by 128 interleaved rANS states.
#pragma once

#include <array>

#include "base/bytes.hpp"
#include "storage/codec/levels.hpp"

namespace welter::codec {

/// Decoding goes a block at a time, so that it stays in the first-level cache and checks its bounds once for each.
inline constexpr std::size_t kBlockSymbols = 4096;

/// The symbols from `first` on, up to the next stretch, and the counts of a sample of them.
struct Stretch {
  Counts counts = {};
  std::size_t first = 0;
};

/// Appends a stream, whose level 0 has a table for each stretch. `symbols` is a multiple of kLanes.
void write_stream(const Kernels& kernels, std::span<const Stretch> stretches, Bytes symbols, ByteWriter& out);

/// Checks the header of a stream of `count` symbols, and passes over the stream. Fills in the tables of `classes`.
PlaneMap map_stream(ByteReader& in, std::size_t count, Classes* classes = nullptr);

class StreamDecoder {
 public:
  /// `plane` is what `map_stream` found in `chunk`. Decodes every level but the first into `lists`.
  StreamDecoder(const Kernels& kernels, const PlaneMap& plane, Bytes chunk, std::vector<std::byte>& lists);
  StreamDecoder(const StreamDecoder&) = delete;
  StreamDecoder& operator=(const StreamDecoder&) = delete;

  /// Decodes the next symbols, whose number is a multiple of kLanes.
  void decode(MutableBytes symbols);
  /// Decodes all the symbols of a stream that has classes.
  void decode(const Classes& classes, MutableBytes symbols);
  /// Throws unless the stream ends exactly here.
  void finish() const;

 private:
  /// However damaged a block is, it reads no further than this from either cursor.
  static constexpr std::size_t kReachBytes = kBlockSymbols + kMarginBytes;

  LevelTables tables_ = {};
  States states_ = {};
  const Kernels& kernels_;
  Cursors<const std::byte> cursors_ = {};
  Cursors<const std::byte> ends_ = {};
  bool refills_moved_ = false;
  std::array<std::byte, 2 * kReachBytes> last_refills_ = {};  ///< A padded copy of the stream's last refills.
};

}  // namespace welter::codec
