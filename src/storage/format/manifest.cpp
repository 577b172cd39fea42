#include "storage/format/manifest.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "storage/codec/dispatch.hpp"
#include "storage/format/blob.hpp"
#include "storage/format/limits.hpp"

namespace welter::storage {
namespace {

Entry read_entry(ByteReader& in, std::uint32_t version) {
  Entry entry;
  const std::string_view path = in.read_text();
  if (!stays_inside(path)) throw Damaged("it lists the unsafe path " + in_quotes(path));
  entry.path = path;
  entry.storage = static_cast<Storage>(in.read<std::uint8_t>());
  expect(entry.storage <= Storage::linked, "a file's storage is unknown");
  entry.is_executable = in.read<std::uint8_t>() != 0;
  entry.original_bytes = in.read<std::uint64_t>();
  entry.stored_bytes = in.read<std::uint64_t>();
  entry.checksum = in.read<std::uint64_t>();
  entry.insertions.resize(in.read<std::uint8_t>());
  std::uint64_t inserted_bytes = 0;
  for (Insertion& insertion : entry.insertions) {
    insertion = {in.read<std::uint32_t>(), in.read<std::uint32_t>()};
    inserted_bytes += insertion.bytes;
  }
  if (version >= 2) entry.link = static_cast<Link>(in.read<std::uint8_t>());
  if (entry.link != Link::none) entry.target = in.read_text();
  expect(entry.link == Link::none ? entry.storage != Storage::linked
                                  : entry.link <= Link::symbolic && entry.storage != Storage::folder,
         "a link is of an unknown kind");
  const bool is_edited = entry.storage == Storage::edited;
  expect(entry.original_bytes <= kMaxFileBytes && (!is_edited || entry.stored_bytes <= kMaxConfigBytes),
         "it declares a size past the limit");
  expect(is_edited != entry.insertions.empty() &&
             (entry.is_packed() || entry.original_bytes + inserted_bytes == entry.stored_bytes),
         "a file's sizes disagree");
  return entry;
}

}  // namespace

void Entry::describe(const Index& index) {
  storage = index.is_opaque() ? Storage::opaque : Storage::tensors;
  original_bytes = index.original_file_bytes();
  stored_bytes = index.stored_file_bytes();
  checksum = index.seal.checksum;
  insertions.clear();
  lacks_checksum = false;
}

FileReport Entry::report() const {
  static constexpr std::array kNames = {"folder", "copied", "edited", "tensors", "opaque", "linked"};
  return {path, kNames.at(static_cast<std::size_t>(storage)), original_bytes, stored_bytes};
}

const Entry* find_entry(const Entries& entries, std::string_view path) {
  const auto found = std::ranges::lower_bound(entries, path, {}, &Entry::path);
  return found != entries.end() && found->path == path ? &*found : nullptr;
}

std::uint64_t total_original_bytes(const Entries& entries) {
  std::uint64_t total = 0;
  for (const Entry& entry : entries) total += entry.original_bytes;
  return total;
}

Report report_of(const Entries& entries, std::uint64_t manifest_bytes, std::span<const Sha256> base_hashes,
                 const Work& work) {
  Report report;
  report.stored_bytes = manifest_bytes;
  if (!base_hashes.empty())
    report.base_sha256 = hexadecimal(base_hashes.size() == 1 ? base_hashes[0] : sha256_of(base_hashes));
  for (const Entry& entry : entries) {
    if (entry.storage == Storage::folder) continue;
    report.files.push_back(entry.report());
    report.original_bytes += entry.original_bytes;
    report.stored_bytes += entry.stored_bytes;
  }
  report.warnings = work.warnings();
  report.seconds = work.seconds();
  return report;
}

std::uint64_t write_manifest(const Manifest& manifest, const Sink& sink) {
  std::vector<std::byte> payload;
  ByteWriter out(payload);
  out.write<std::uint32_t>(manifest.entries.size());
  for (const Entry& entry : manifest.entries) {
    if (entry.lacks_checksum) throw std::logic_error("an entry lacks its checksum");
    out.write_text(entry.path);
    out.write<std::uint8_t>(static_cast<std::uint8_t>(entry.storage));
    out.write<std::uint8_t>(entry.is_executable ? 1 : 0);
    out.write<std::uint64_t>(entry.original_bytes);
    out.write<std::uint64_t>(entry.stored_bytes);
    out.write<std::uint64_t>(entry.checksum);
    out.write<std::uint8_t>(entry.insertions.size());
    for (const Insertion& insertion : entry.insertions) {
      out.write<std::uint32_t>(insertion.offset);
      out.write<std::uint32_t>(insertion.bytes);
    }
    out.write<std::uint8_t>(static_cast<std::uint8_t>(entry.link));
    if (entry.link != Link::none) out.write_text(entry.target);
  }
  write_base_name(manifest.base_sha256 ? std::optional(BaseName{manifest.base_sha256, {}}) : std::nullopt, out);
  return write_record(kManifestMagic, kFormatVersion, payload, 0, sink).stored_bytes;
}

Manifest read_manifest(const Source& source) {
  return naming_damage(source.name(), [&] {
    std::vector<std::byte> payload;
    const Seal seal = read_record(kManifestMagic, source, payload);
    expect(seal.stored_bytes == source.size(), "it has bytes before its record");
    ByteReader in(payload);
    const std::size_t count = in.read<std::uint32_t>();
    expect(count <= kMaxFiles, "it declares more than the limit of 1,000,000 files");
    Manifest manifest;
    Entries& entries = manifest.entries;
    while (entries.size() < count) {
      Entry entry = read_entry(in, seal.version);
      expect(entries.empty() || entries.back().path < entry.path, "its paths repeat, or are out of order");
      entries.push_back(std::move(entry));
    }
    for (const Entry& entry : entries) {
      if (entry.link == Link::none) continue;
      const Entry* target = find_entry(entries, entry.target);
      expect(target != nullptr && target->link == Link::none && target->storage != Storage::folder,
             "a link does not lead to a file");
    }
    if (seal.version >= 2) manifest.base_sha256 = read_base_name(in, seal.version).value_or(BaseName()).sha256;
    expect(in.remaining() == 0, "it is longer than its fields");
    return manifest;
  });
}

std::uint64_t copy_file(const Source& source, const Sink& sink, Work& work) {
  std::vector<std::uint64_t> checksums(chunk_count(source.size()));
  const auto copy_chunk = [&](std::size_t chunk) {
    thread_local std::vector<std::byte> scratch;
    const std::uint64_t at = chunk * codec::kChunkBytes;
    const Bytes bytes = source.view(at, original_chunk_bytes(source.size(), chunk), scratch);
    checksums[chunk] = codec::checksum(bytes);
    sink(at, bytes);
    work.advance(bytes.size());
  };
  for (std::size_t chunk = 0; work.is_in_order && chunk < checksums.size(); ++chunk) copy_chunk(chunk);
  if (!work.is_in_order) work.for_each(checksums.size(), copy_chunk);
  return codec::checksum(std::as_bytes(std::span(checksums)));
}

Index read_entry_index(const Source& source, const Entry& entry) {
  Index index = read_index(source);
  Entry found;
  found.describe(index);
  expect(found.checksum == entry.checksum && found.storage == entry.storage &&
             found.original_bytes == entry.original_bytes,
         "it is not the file that the manifest lists");
  return index;
}

}  // namespace welter::storage
