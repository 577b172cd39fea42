#include "storage/format/index.hpp"

#include <algorithm>
#include <array>

#include "base/host_device.hpp"
#include "storage/codec/dispatch.hpp"
#include "storage/format/blob.hpp"
#include "storage/format/limits.hpp"
#include "storage/format/safetensors.hpp"

namespace welter::storage {
namespace {

/// Added to a segment's kind.
constexpr std::uint8_t kHasBaseTensor = 0x80;

std::vector<std::uint64_t> read_checksums(ByteReader& in, std::uint64_t count) {
  const Bytes listed = in.take(count * sizeof(std::uint64_t));
  std::vector<std::uint64_t> checksums(count);
  std::memcpy(checksums.data(), listed.data(), listed.size());
  return checksums;
}

Segment read_segment(ByteReader& in, const Index& index) {
  Segment segment;
  const auto kind = in.read<std::uint8_t>();
  segment.kind = static_cast<Segment::Kind>(kind & ~kHasBaseTensor);
  const bool may_have_base = segment.kind == Segment::Kind::blob || segment.kind == Segment::Kind::shared;
  expect(static_cast<Segment::Kind>(kind) <= Segment::Kind::duplicate || (index.seal.version >= 2 && may_have_base),
         "a segment's kind is unknown");
  segment.original_bytes = in.read<std::uint64_t>();
  expect(segment.original_bytes > 0 && segment.original_bytes <= kMaxFileBytes - index.original_file_bytes(),
         "it declares an empty segment, or a size past the limit of 1 TiB");
  const bool is_plain = segment.kind == Segment::Kind::plain;
  segment.stored_bytes = is_plain ? segment.original_bytes : in.read<std::uint64_t>();
  segment.checksums = read_checksums(in, is_plain ? ceil_div(segment.original_bytes, kPlainBlockBytes) : 1);
  if (segment.kind == Segment::Kind::duplicate) {
    segment.duplicate_of = in.read<std::uint32_t>();
    expect(segment.duplicate_of < index.segments.size() &&
               index.segments[segment.duplicate_of].kind == Segment::Kind::blob &&
               index.segments[segment.duplicate_of].original_bytes == segment.original_bytes,
           "a duplicate does not refer to an earlier blob of its size");
  }
  if (segment.kind == Segment::Kind::shared) {
    segment.place = {std::string(in.read_text()), in.read<std::uint64_t>(), in.read<std::uint64_t>(),
                     in.read<std::uint64_t>()};
    expect(stays_inside(segment.place.path), "it refers to an unsafe path");
  }
  if ((kind & kHasBaseTensor) != 0) {
    // Version 2 numbered the base's tensors, which holds only while no other is added or removed.
    if (index.seal.version == 2) in.take(sizeof(std::uint32_t));
    segment.base_tensor = BaseTensor{read_checksums(in, chunk_count(segment.original_bytes))};
  }
  return segment;
}

}  // namespace

bool stays_inside(std::string_view path) {
  if (path.size() > kMaxPathBytes || path.find('\0') != std::string_view::npos) return false;
  const std::string parts = '/' + std::string(path) + '/';
  return std::ranges::count(path, '/') <= kMaxFolderDepth &&
         std::ranges::all_of(std::array{"//", "/./", "/../"},
                             [&](const char* bad) { return parts.find(bad) == std::string::npos; });
}

std::uint64_t Index::original_data_bytes() const {
  return segments.empty() ? 0 : segments.back().original_offset + segments.back().original_bytes;
}

std::uint64_t Index::stored_data_end() const {
  return segments.empty() ? stored_preamble_bytes : segments.back().stored_offset + segments.back().stored_bytes;
}

const Segment& Index::segment_at(std::uint64_t original_offset) const {
  return *std::prev(std::ranges::upper_bound(segments, original_offset, {}, &Segment::original_offset));
}

void Index::append(Segment segment) {
  segment.original_offset = original_data_bytes();
  segment.stored_offset = stored_data_end();
  segments.push_back(std::move(segment));
}

void write_index(Index& index, const Sink& sink) {
  std::vector<std::byte> payload;
  ByteWriter out(payload);
  out.write<std::uint32_t>(index.stored_preamble_bytes);
  out.write_text(text_of(index.original_preamble));
  out.write<std::uint32_t>(index.segments.size());
  for (const Segment& segment : index.segments) {
    out.write<std::uint8_t>(static_cast<std::uint8_t>(segment.kind) | (segment.base_tensor ? kHasBaseTensor : 0));
    out.write<std::uint64_t>(segment.original_bytes);
    if (segment.kind != Segment::Kind::plain) out.write<std::uint64_t>(segment.stored_bytes);
    out.append(std::as_bytes(std::span(segment.checksums)));
    if (segment.kind == Segment::Kind::duplicate) out.write<std::uint32_t>(segment.duplicate_of);
    if (segment.kind == Segment::Kind::shared) {
      const BlobPlace& place = segment.place;
      out.write_text(place.path);
      for (const auto field : {place.stored_offset, place.stored_bytes, place.header_checksum})
        out.write<std::uint64_t>(field);
    }
    if (segment.base_tensor) out.append(std::as_bytes(std::span(segment.base_tensor->checksums)));
  }
  out.write_text(index.path);
  write_base_name(index.base, out);
  index.seal =
      write_record(kIndexMagic, kFormatVersion, payload, index.stored_data_end() + sizeof(std::uint64_t), sink);
}

void write_stored_preamble(const Index& index, Bytes preamble, const Sink& sink) {
  const std::uint64_t checksum = codec::checksum(preamble);
  sink(index.stored_data_end(), std::as_bytes(std::span(&checksum, 1)));
  sink(0, preamble);
}

Index read_index_alone(const Source& source) {
  Index index;
  std::vector<std::byte> buffer;
  index.seal = read_record(kIndexMagic, source, buffer);
  ByteReader in(buffer);
  index.stored_preamble_bytes = in.read<std::uint32_t>();
  const Bytes preamble = in.take(in.read<std::uint32_t>());
  expect(std::max<std::uint64_t>(index.stored_preamble_bytes, preamble.size()) <= kLengthBytes + kMaxHeaderBytes,
         "it declares a header past the limit of 100,000,000 bytes");
  index.original_preamble.assign(preamble.begin(), preamble.end());
  const std::size_t segments = in.read<std::uint32_t>();
  expect(segments <= kMaxTensors, "it declares more than the limit of 1,000,000 segments");
  while (index.segments.size() < segments) {
    Segment segment = read_segment(in, index);
    expect(segment.stored_bytes <= source.size(), "it is shorter than its index says");
    index.append(std::move(segment));
  }
  if (index.seal.version >= 2) {
    index.path = in.read_text();
    expect(index.path.empty() || stays_inside(index.path), "its own path is unsafe");
    index.base = read_base_name(in, index.seal.version);
  }
  for (const Segment& segment : index.segments) {
    expect(!segment.base_tensor || index.base, "it has differences, but names no base");
    expect(segment.kind != Segment::Kind::shared || !index.path.empty(), "it shares a tensor, but is in no folder");
  }
  expect(in.remaining() == 0, "its index is longer than its fields");
  expect(index.stored_file_bytes() == source.size(), "its size is not what its index says");
  return index;
}

Index read_index(const Source& source) {
  Index index = read_index_alone(source);
  std::vector<std::byte> buffer;
  const auto checksum = integer_at<std::uint64_t>(source.view(index.stored_data_end(), 8, buffer).data());
  expect(codec::checksum(source.view(0, index.stored_preamble_bytes, buffer)) == checksum,
         "its header fails its checksum");
  return index;
}

}  // namespace welter::storage
