#include "bundle/packed_file.hpp"

#include "bundle/safetensors.hpp"

namespace welter::bundle {
namespace {

/// Enough to keep the threads busy across small tensors, and few enough to take no memory to speak of.
constexpr std::size_t kPiecesInBatch = 4096;

StoredBlob open_blob(const Source& source, const Segment& segment) {
  StoredBlob blob(source, segment.stored_offset, segment.stored_bytes);
  codec::expect(blob.header_checksum() == segment.checksums[0] && blob.info().type.bytes() == segment.original_bytes &&
                    blob.info().duplicate_of.has_value() == (segment.kind == Segment::Kind::duplicate),
                "a blob is not the one that the index names");
  return blob;
}

}  // namespace

bool looks_packed(const Source& source) {
  const std::string first_key = "{\"" + std::string(kIndexTensorName) + "\":";
  std::vector<std::byte> scratch;
  const std::string_view start =
      codec::text_of(source.view(0, std::min(source.size(), kLengthBytes + first_key.size()), scratch));
  return start.starts_with(kOpaqueMagic) || start.ends_with(first_key) || ends_with(source, kIndexMagic);
}

void list_pieces(const Source& source, const Index& index, const Segment& segment, std::uint64_t first,
                 std::uint64_t end, std::uint64_t output_offset, std::vector<Piece>& pieces) {
  if (segment.kind != Segment::Kind::plain) {
    StoredBlob blob = open_blob(source, segment);
    if (segment.kind == Segment::Kind::duplicate) blob = open_blob(source, index.segments[segment.duplicate_of]);
    blob.list_pieces(first, end, output_offset, pieces);
    return;
  }
  for (std::uint64_t block = first / kPlainBlockBytes; first < end && block * kPlainBlockBytes < end; ++block) {
    const std::uint64_t at = block * kPlainBlockBytes;
    const auto bytes = static_cast<std::uint32_t>(std::min(kPlainBlockBytes, segment.original_bytes - at));
    const std::uint64_t checksum = segment.checksums[block];
    pieces.push_back({codec::Codec::raw, bytes, bytes, segment.stored_offset + at,
                      static_cast<std::int64_t>(output_offset + at - first), Checksums{checksum, checksum}});
  }
}

void restore_file(const Source& source, const Index& index, const Sink& sink, Work& work) {
  sink(0, index.original_preamble);
  std::vector<Piece> pieces;
  for (const Segment& segment : index.segments) {
    // A long plain segment has too many blocks to list at once.
    const std::uint64_t step =
        segment.kind == Segment::Kind::plain ? kPiecesInBatch * kPlainBlockBytes : segment.original_bytes;
    for (std::uint64_t first = 0; first < segment.original_bytes; first += step) {
      list_pieces(source, index, segment, first, std::min(first + step, segment.original_bytes),
                  index.original_preamble.size() + segment.original_offset + first, pieces);
      if (pieces.size() < kPiecesInBatch) continue;
      decode_pieces(source, pieces, sink, work);
      pieces.clear();
    }
  }
  decode_pieces(source, pieces, sink, work);
  work.advance(index.original_preamble.size());
}

}  // namespace welter::bundle
