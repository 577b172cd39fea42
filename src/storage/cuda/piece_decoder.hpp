// Decoding pieces into the memory of a GPU, or of the host.
#pragma once

#include <map>
#include <mutex>

#include "storage/format/pieces.hpp"
#include "welter/device.hpp"

namespace welter::storage {

class IdleLoaders;

/// Any thread may call it. It serves each GPU one call at a time, which bounds the staging memory.
class PieceDecoder {
 public:
  PieceDecoder();

  void decode(std::span<const Piece> pieces, MutableBytes out, const Queue& queue);

 private:
  std::shared_ptr<IdleLoaders> idle_;
  std::mutex mutex_;
  std::map<int, std::mutex> turns_;
};

/// Throws unless the caller's output has exactly this size.
void require_size(MutableBytes out, std::uint64_t bytes);

}  // namespace welter::storage
