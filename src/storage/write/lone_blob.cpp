#include "storage/write/lone_blob.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "storage/cuda/piece_decoder.hpp"
#include "storage/write/blob_writer.hpp"

namespace welter {

std::size_t max_blob_bytes(const TensorType& type) {
  return storage::max_stored_bytes({.original_bytes = type.bytes(), .blob = storage::BlobHeader{{type, {}}}});
}

std::size_t encode_blob(const TensorType& type, std::span<const std::byte> data, std::span<std::byte> blob,
                        int threads) {
  if (data.size() != type.bytes()) {
    throw Error(fmt::format("a tensor of this dtype and shape has {} bytes, not {}", type.bytes(), data.size()));
  }
  if (blob.size() < max_blob_bytes(type)) {
    throw Error(fmt::format("the blob needs room for {} bytes, not {}", max_blob_bytes(type), blob.size()));
  }
  storage::Part part = {.original_bytes = data.size(), .blob = storage::BlobHeader{{type, {}}}};
  Work work({.threads = threads});
  const auto copy = [&](std::uint64_t offset, Bytes bytes) { std::ranges::copy(bytes, blob.data() + offset); };
  return storage::write_blobs(MemorySource(data, "the tensor"), {&part, 1}, 0, copy, work);
}

void decode_blob(std::span<const std::byte> blob, std::span<std::byte> out, const Queue& queue) {
  const MemorySource source(blob, "the blob");
  naming_damage(source.name(), [&] {
    const storage::StoredBlob stored(source, 0, blob.size());
    if (!holds_data(stored.info()) ||
        std::ranges::any_of(stored.chunks(), codec::needs_base, &storage::ChunkEntry::codec))
      throw Error("the blob needs another tensor, which only its bundle can find");
    storage::require_size(out, stored.info().type.bytes());
    std::vector<storage::Piece> pieces;
    stored.list_pieces(0, out.size(), 0, pieces);
    storage::PieceDecoder().decode(pieces, out, queue);
  });
}

}  // namespace welter
