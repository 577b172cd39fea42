#include "storage/read/unpacked_file.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace welter::storage {

void UnpackedFile::read(std::uint64_t offset, MutableBytes out) const {
  expect_inside(offset, out.size());
  const Bytes preamble = file_->index.value().original_preamble;
  if (offset < preamble.size()) {
    const std::uint64_t count = std::min<std::uint64_t>(out.size(), preamble.size() - offset);
    std::ranges::copy(preamble.subspan(offset, count), out.begin());
    out = out.subspan(count);
    offset += count;
  }
  naming_damage(name(), [&] {
    for (std::uint64_t done = 0; done < out.size();)
      done += read_some(offset - preamble.size() + done, out.subspan(done));
  });
}

Piece UnpackedFile::piece_at(std::uint64_t offset) const {
  constexpr std::size_t kKeptSegments = 64;
  const Segment& segment = file_->index.value().segment_at(offset);
  const std::scoped_lock lock(mutex_);
  if (!listed_.contains(&segment)) {
    std::vector<Piece> pieces;
    file_->packed().list_pieces(segment, 0, segment.original_bytes, segment.original_offset, pieces);
    if (listed_.size() == kKeptSegments) listed_.erase(listed_.begin());
    listed_[&segment] = std::move(pieces);
  }
  const std::uint64_t piece_bytes = segment.kind == Segment::Kind::plain ? kPlainBlockBytes : codec::kChunkBytes;
  return listed_[&segment][(offset - segment.original_offset) / piece_bytes];
}

std::uint64_t UnpackedFile::read_some(std::uint64_t offset, MutableBytes out) const {
  const Piece piece = piece_at(offset);
  const auto start = static_cast<std::uint64_t>(piece.output_offset);
  if (start == offset && piece.original_bytes <= out.size())
    return read_piece(piece, out.first(piece.original_bytes)).size();

  std::unique_lock lock(mutex_);
  std::shared_ptr<const Decoded> decoded = last_;
  lock.unlock();
  if (!decoded || decoded->offset != start) {
    Decoded fresh = {start, std::vector<std::byte>(piece.original_bytes)};
    read_piece(piece, fresh.bytes);
    decoded = std::make_shared<const Decoded>(std::move(fresh));
    lock.lock();
    last_ = decoded;
    lock.unlock();
  }
  const Bytes rest = Bytes(decoded->bytes).subspan(offset - start);
  const std::size_t count = std::min(rest.size(), out.size());
  std::ranges::copy(rest.first(count), out.begin());
  return count;
}

}  // namespace welter::storage
