#include "storage/format/blob.hpp"

#include <algorithm>

#include "base/host_device.hpp"
#include "base/text.hpp"
#include "storage/codec/dispatch.hpp"
#include "storage/format/limits.hpp"
#include "storage/format/record.hpp"

namespace welter::storage {
namespace {

using codec::kChunkBytes;

constexpr std::string_view kBlobMagic = "\x89WELTERB";
constexpr std::size_t kPrefixBytes = kMagicBytes + 2 * sizeof(std::uint32_t);
constexpr std::size_t kChunkEntryBytes = 20;
constexpr int kCodecShift = 24;
enum Kind : std::uint8_t { kData, kDuplicate, kShared };

/// The size of a type that was read from storage.
std::uint64_t declared_bytes(const TensorType& type) {
  try {
    return type.bytes();
  } catch (const Error& error) {
    throw Damaged(error.what());
  }
}

BlobHeader read_fields(ByteReader& in) {
  BlobHeader header;
  const auto kind = in.read<std::uint8_t>();
  expect(kind <= kShared, "a blob's kind is unknown");
  header.info.type.dtype = in.read_text();
  header.info.type.shape.resize(in.read<std::uint8_t>());
  for (std::uint64_t& side : header.info.type.shape) side = in.read<std::uint64_t>();
  const std::uint64_t bytes = declared_bytes(header.info.type);
  if (kind != kData) {
    (kind == kDuplicate ? header.info.duplicate_of : header.info.stored_in) = in.read_text();
    return header;
  }
  ByteReader table(in.take(chunk_count(bytes) * kChunkEntryBytes));
  for (std::uint64_t chunk = 0; chunk < chunk_count(bytes); ++chunk) {
    const auto size_and_codec = table.read<std::uint32_t>();
    const ChunkEntry& entry =
        header.chunks.emplace_back(ChunkEntry{static_cast<codec::Codec>(size_and_codec >> kCodecShift),
                                              size_and_codec % (1U << kCodecShift),
                                              {table.read<std::uint64_t>(), table.read<std::uint64_t>()}});
    const std::uint32_t original = original_chunk_bytes(bytes, chunk);
    expect(entry.codec == codec::Codec::raw ? entry.stored_bytes == original : entry.stored_bytes < original,
           "a chunk has an impossible size");
  }
  return header;
}

/// What a blob without data has in place of its chunks' entries.
const std::optional<std::string>& reference_of(const BlobInfo& info) {
  return info.duplicate_of ? info.duplicate_of : info.stored_in;
}

}  // namespace

std::uint32_t BlobHeader::version() const {
  const auto is_new = [](const ChunkEntry& chunk) { return chunk.codec > codec::Codec::floats; };
  return info.stored_in || std::ranges::any_of(chunks, is_new) ? 2 : 1;
}

std::uint32_t original_chunk_bytes(std::uint64_t original_bytes, std::uint64_t chunk) {
  return std::min<std::uint64_t>(kChunkBytes, original_bytes - chunk * kChunkBytes);
}

std::uint64_t chunk_count(std::uint64_t original_bytes) { return ceil_div<std::uint64_t>(original_bytes, kChunkBytes); }

std::uint64_t blob_header_bytes(const BlobInfo& info) {
  const std::uint64_t type_bytes = sizeof(std::uint32_t) + info.type.dtype.size() + 1 + 8 * info.type.shape.size();
  const auto& reference = reference_of(info);
  const std::uint64_t body_bytes =
      reference ? sizeof(std::uint32_t) + reference->size() : kChunkEntryBytes * chunk_count(info.type.bytes());
  return round_up(kPrefixBytes + sizeof(Kind) + type_bytes + body_bytes, kBlobAlignment) + sizeof(std::uint64_t);
}

std::vector<std::byte> write_blob_header(const BlobHeader& header) {
  const BlobInfo& info = header.info;
  std::vector<std::byte> bytes;
  ByteWriter out(bytes);
  out.append(bytes_of(kBlobMagic));
  out.write<std::uint32_t>(header.version());
  out.write<std::uint32_t>(blob_header_bytes(info));
  out.write<std::uint8_t>(info.duplicate_of ? kDuplicate : info.stored_in ? kShared : kData);
  out.write_text(info.type.dtype);
  out.write<std::uint8_t>(info.type.shape.size());
  for (const std::uint64_t side : info.type.shape) out.write<std::uint64_t>(side);
  if (const auto& reference = reference_of(info)) out.write_text(*reference);
  for (const ChunkEntry& chunk : header.chunks) {
    out.write<std::uint32_t>(chunk.stored_bytes | static_cast<std::uint32_t>(chunk.codec) << kCodecShift);
    out.write<std::uint64_t>(chunk.checksums.stored);
    out.write<std::uint64_t>(chunk.checksums.original);
  }
  out.align(kBlobAlignment);
  out.write<std::uint64_t>(codec::checksum(bytes));
  return bytes;
}

StoredBlob::StoredBlob(const Source& source, std::uint64_t offset, std::uint64_t bytes) : source_(&source) {
  std::vector<std::byte> scratch;
  ByteReader prefix(source.view(offset, std::min<std::uint64_t>(bytes, kPrefixBytes), scratch));
  expect(is_blob(prefix.take(kMagicBytes)), "a blob does not start with its mark");
  const auto version = prefix.read<std::uint32_t>();
  const std::uint64_t header_bytes = prefix.read<std::uint32_t>();
  expect(header_bytes >= kPrefixBytes + sizeof(header_checksum_) && header_bytes <= std::min(bytes, kMaxHeaderBytes),
         "a blob's header has an impossible size");

  const Bytes header = source.view(offset, header_bytes, scratch);
  const Bytes covered = header.first(header_bytes - sizeof(header_checksum_));
  header_checksum_ = integer_at<std::uint64_t>(&header[covered.size()]);
  expect(codec::checksum(covered) == header_checksum_, "a blob's header fails its checksum");
  require_known_version(version, source.name());
  ByteReader in(covered.subspan(kPrefixBytes));
  header_ = read_fields(in);
  expect(header_.version() <= version, "a blob has what its version lacks");
  expect(header_bytes == blob_header_bytes(header_.info), "a blob's header is longer than its fields");

  chunks_offset_ = offset + header_bytes;
  std::uint64_t used = header_bytes;
  for (const ChunkEntry& chunk : header_.chunks) used += chunk.stored_bytes;
  expect(round_up(used, kBlobAlignment) == bytes, "a blob's size is not what its header says");
  const Bytes padding = source.view(offset + used, bytes - used, scratch);
  expect(std::ranges::count(padding, std::byte{0}) == std::ssize(padding), "a blob's padding is not zero");
}

void StoredBlob::list_pieces(std::uint64_t first, std::uint64_t end, std::uint64_t output_offset,
                             std::vector<Piece>& pieces) const {
  const std::uint64_t tensor_bytes = header_.info.type.bytes();
  std::uint64_t stored_offset = chunks_offset_;
  for (std::uint64_t chunk = 0; first < end && chunk < chunk_count(end); ++chunk) {
    const ChunkEntry& entry = header_.chunks[chunk];
    if (chunk >= first / kChunkBytes) {
      pieces.push_back({source_, entry.codec, entry.stored_bytes, original_chunk_bytes(tensor_bytes, chunk),
                        stored_offset, static_cast<std::int64_t>(output_offset + chunk * kChunkBytes - first),
                        entry.checksums});
    }
    stored_offset += entry.stored_bytes;
  }
}

bool is_blob(Bytes bytes) { return text_of(bytes).starts_with(kBlobMagic); }

}  // namespace welter::storage
