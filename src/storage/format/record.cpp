#include "storage/format/record.hpp"

#include <fmt/core.h>

#include "base/text.hpp"
#include "storage/codec/dispatch.hpp"
#include "storage/codec/zstd_codec.hpp"
#include "storage/format/limits.hpp"

namespace welter::storage {
namespace {

constexpr std::size_t kFieldsBytes = 3 * sizeof(std::uint32_t);
constexpr std::size_t kTrailerBytes = kFieldsBytes + sizeof(std::uint64_t) + 8;

}  // namespace

void require_known_version(std::uint32_t version, std::string_view subject) {
  expect(version != 0, "its format version is 0");
  if (version > kFormatVersion) {
    throw Error(fmt::format("{} has format version {}, and this release reads up to {}: upgrade Welter", subject,
                            version, kFormatVersion));
  }
}

Seal write_record(std::string_view magic, std::uint32_t version, Bytes payload, std::uint64_t offset,
                  const Sink& sink) {
  std::vector<std::byte> record;
  codec::encode_zstd(payload, record);
  if (std::max(payload.size(), record.size()) > kMaxRecordBytes)
    throw Error("a list of contents is past its limit of 256 MiB");
  ByteWriter out(record);
  out.write<std::uint32_t>(record.size());
  out.write<std::uint32_t>(payload.size());
  out.write<std::uint32_t>(version);
  const std::uint64_t checksum = codec::checksum(record);
  out.write<std::uint64_t>(checksum);
  out.append(bytes_of(magic));
  sink(offset, record);
  return {record.size(), checksum, version};
}

bool ends_with(const Source& source, std::string_view magic) {
  std::vector<std::byte> scratch;
  return source.size() >= magic.size() &&
         text_of(source.view(source.size() - magic.size(), magic.size(), scratch)) == magic;
}

Seal read_record(std::string_view magic, const Source& source, std::vector<std::byte>& payload) {
  expect(source.size() >= kTrailerBytes && ends_with(source, magic), "it is cut off, or its last bytes have changed");
  std::vector<std::byte> scratch;
  ByteReader trailer(source.view(source.size() - kTrailerBytes, kTrailerBytes, scratch));
  const std::uint64_t frame_bytes = trailer.read<std::uint32_t>();
  const std::uint64_t payload_bytes = trailer.read<std::uint32_t>();
  const auto version = trailer.read<std::uint32_t>();
  const Seal seal = {frame_bytes + kTrailerBytes, trailer.read<std::uint64_t>(), version};
  expect(frame_bytes <= kMaxRecordBytes && seal.stored_bytes <= source.size(),
         "its list of contents has an impossible size");

  const Bytes covered = source.view(source.size() - seal.stored_bytes, frame_bytes + kFieldsBytes, scratch);
  expect(codec::checksum(covered) == seal.checksum, "its list of contents fails its checksum");
  require_known_version(version, source.name());
  expect(payload_bytes <= kMaxRecordBytes, "its list of contents is past the limit of 256 MiB");
  payload.resize(payload_bytes);
  codec::decode_zstd(covered.first(frame_bytes), payload);
  return seal;
}

}  // namespace welter::storage
