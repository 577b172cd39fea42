#include "storage/read/packed_file.hpp"

#include <fmt/core.h>

#include "base/text.hpp"

namespace welter::storage {
namespace {

/// Enough to keep the threads busy across small tensors, and few enough to take no memory to speak of.
constexpr std::size_t kPiecesInBatch = 4096;

StoredBlob open_blob(const Source& source, const Segment& segment) {
  StoredBlob blob(source, segment.stored_offset, segment.stored_bytes);
  expect(blob.header_checksum() == segment.checksums[0] && blob.info().type.bytes() == segment.original_bytes &&
             blob.info().duplicate_of.has_value() == (segment.kind == Segment::Kind::duplicate) &&
             blob.info().stored_in.has_value() == (segment.kind == Segment::Kind::shared),
         "a blob is not the one that the index names");
  return blob;
}

StoredBlob open_shared_blob(const Source& source, const Segment& segment) {
  return naming_damage(source.name(), [&] {
    const BlobPlace& place = segment.place;
    return open_blob(source, {.kind = Segment::Kind::blob,
                              .original_bytes = segment.original_bytes,
                              .stored_bytes = place.stored_bytes,
                              .checksums = {place.header_checksum},
                              .stored_offset = place.stored_offset});
  });
}

void list_blocks(const Source& source, const Segment& segment, std::uint64_t first, std::uint64_t end,
                 std::uint64_t output_offset, std::vector<Piece>& pieces) {
  for (std::uint64_t block = first / kPlainBlockBytes; first < end && block * kPlainBlockBytes < end; ++block) {
    const std::uint64_t at = block * kPlainBlockBytes;
    const auto bytes = static_cast<std::uint32_t>(std::min(kPlainBlockBytes, segment.original_bytes - at));
    const std::uint64_t checksum = segment.checksums[block];
    pieces.push_back({&source, codec::Codec::raw, bytes, bytes, segment.stored_offset + at,
                      static_cast<std::int64_t>(output_offset + at - first), Checksums{checksum, checksum}});
  }
}

/// Calls `list` for stretches of every segment, and `use` whenever it has listed enough pieces.
template <class List, class Use>
void in_batches(const Index& index, List list, Use use) {
  std::vector<Piece> pieces;
  for (const Segment& segment : index.segments) {
    const std::uint64_t step =
        kPiecesInBatch * (segment.kind == Segment::Kind::plain ? kPlainBlockBytes : codec::kChunkBytes);
    for (std::uint64_t first = 0; first < segment.original_bytes; first += step) {
      list(segment, first, std::min(first + step, segment.original_bytes), pieces);
      if (pieces.size() < kPiecesInBatch) continue;
      use(pieces);
      pieces.clear();
    }
  }
  use(pieces);
}

}  // namespace

bool looks_packed(const Source& source) {
  const std::string first_key = "{\"" + std::string(kIndexTensorName) + "\":";
  std::vector<std::byte> scratch;
  const std::string_view start = text_of(source.view(0, std::min(source.size(), kOpaquePreamble.size()), scratch));
  return (start.size() > kLengthBytes && start.substr(kLengthBytes).starts_with(first_key)) ||
         start == kOpaquePreamble || start.starts_with(kOldOpaquePreamble) || ends_with(source, kIndexMagic);
}

StoredBlob PackedFile::data_of(const Segment& segment) const {
  StoredBlob blob = open_blob(source, segment);
  if (segment.kind == Segment::Kind::duplicate) return open_blob(source, index.segments[segment.duplicate_of]);
  if (segment.kind == Segment::Kind::blob) return blob;
  if (surroundings == nullptr || !surroundings->neighbours.contains(segment.place.path))
    throw Error(
        fmt::format("{} shares tensors with {}, which is missing", source.name(), printable(segment.place.path)));
  return open_shared_blob(surroundings->neighbours.at(segment.place.path), segment);
}

// NOLINTBEGIN(misc-no-recursion): no deeper than kMaxChainRead.

std::vector<Piece> PackedFile::base_chunks(const Segment& segment, std::uint64_t first_chunk,
                                           std::uint64_t end_chunk) const {
  if (surroundings == nullptr || !surroundings->base_tensors.contains(segment.stored_offset))
    throw Error(source.name() + " needs its base, which is missing");
  const FoundTensor& tensor = surroundings->base_tensors.at(segment.stored_offset);
  const std::vector<std::uint64_t>& checksums = segment.base_tensor.value().checksums;
  // The base's tensor may have grown since.
  while (end_chunk > first_chunk && checksums[end_chunk - 1] == 0) --end_chunk;
  std::vector<Piece> pieces = tensor.chunks(first_chunk, end_chunk);
  bool is_same = pieces.size() == end_chunk - first_chunk;
  for (std::size_t at = 0; at < pieces.size(); ++at) {
    const std::uint64_t checksum = checksums[first_chunk + at];
    const Checksums own = pieces[at].checksums.value_or(Checksums{checksum, checksum});
    pieces[at].checksums = own;
    is_same = is_same && own.original == checksum;
  }
  if (is_same) return pieces;
  throw Error(fmt::format("the tensor {} is not of the base that {} was packed against: it has other values",
                          in_quotes(tensor.header->name), source.name()));
}

void PackedFile::list_pieces(const Segment& segment, std::uint64_t first, std::uint64_t end,
                             std::uint64_t output_offset, std::vector<Piece>& pieces) const {
  if (segment.kind == Segment::Kind::plain) return list_blocks(source, segment, first, end, output_offset, pieces);
  const std::size_t earlier = pieces.size();
  data_of(segment).list_pieces(first, end, output_offset, pieces);
  const std::span listed = std::span(pieces).subspan(earlier);
  if (segment.kind == Segment::Kind::shared) {
    for (Piece& piece : listed) piece.owner = Piece::Owner::neighbour;
  }
  const Segment& data = index.data_segment(segment);
  if (!data.base_tensor) return;
  std::vector<Piece> bases = base_chunks(data, first / codec::kChunkBytes, chunk_count(end));
  for (std::size_t at = 0; at < std::min(listed.size(), bases.size()); ++at) {
    if (codec::needs_base(listed[at].codec)) listed[at].base = std::make_shared<Piece>(std::move(bases[at]));
  }
}

// NOLINTEND(misc-no-recursion)

void PackedFile::restore(const Sink& sink, Work& work) const {
  sink(0, index.original_preamble);
  in_batches(
      index,
      [&](const Segment& segment, std::uint64_t first, std::uint64_t end, std::vector<Piece>& pieces) {
        list_pieces(segment, first, end, index.original_preamble.size() + segment.original_offset + first, pieces);
      },
      [&](std::span<const Piece> pieces) { decode_pieces(pieces, index.original_file_bytes(), sink, work); });
  work.advance(index.original_preamble.size());
}

void PackedFile::check_stored_bytes(Work& work) const {
  in_batches(
      index,
      [&](const Segment& segment, std::uint64_t first, std::uint64_t end, std::vector<Piece>& pieces) {
        if (segment.kind == Segment::Kind::plain) return list_blocks(source, segment, first, end, 0, pieces);
        const StoredBlob blob = open_blob(source, segment);
        if (holds_data(blob.info())) blob.list_pieces(first, end, 0, pieces);
      },
      [&](std::span<const Piece> pieces) {
        work.for_each(pieces.size(), [&](std::size_t at) {
          thread_local std::vector<std::byte> scratch;
          check_stored(pieces[at], source.view(pieces[at].stored_offset, pieces[at].stored_bytes, scratch));
          work.advance(pieces[at].original_bytes);
        });
      });
}

}  // namespace welter::storage
