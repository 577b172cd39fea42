#include "storage/containers/archive.hpp"

#include <archive.h>
#include <archive_entry.h>

#include <cstdio>
#include <memory>
#include <new>

namespace welter::storage {
namespace {

// libarchive reads from a cursor through these callbacks. No exception may pass through a C library, so a failure
// becomes a status. If the disk is at fault, packing meets the same failure and reports it.

la_ssize_t read_block(archive* /*reader*/, void* cursor, const void** block) {
  constexpr std::uint64_t kBlockBytes = 4096;
  Cursor& in = *static_cast<Cursor*>(cursor);
  try {
    const Bytes bytes = in.take(std::min(kBlockBytes, in.remaining()));
    *block = bytes.data();
    return std::ssize(bytes);
  } catch (...) {
    return ARCHIVE_FATAL;
  }
}

la_int64_t seek(archive* /*reader*/, void* cursor, la_int64_t distance, int whence) {
  Cursor& in = *static_cast<Cursor*>(cursor);
  const std::uint64_t from = whence == SEEK_SET   ? in.range().offset
                             : whence == SEEK_CUR ? in.offset()
                                                  : in.range().end();
  try {
    in.seek(from + distance);
    return static_cast<la_int64_t>(in.offset() - in.range().offset);
  } catch (...) {
    return ARCHIVE_FATAL;
  }
}

la_int64_t skip(archive* /*reader*/, void* cursor, la_int64_t bytes) {
  Cursor& in = *static_cast<Cursor*>(cursor);
  return static_cast<la_int64_t>(in.skip(std::min<std::uint64_t>(bytes, in.remaining())).bytes);
}

/// libarchive tells a zip member's method only in the name that it gives the format, such as "ZIP 2.0 (deflation)".
bool is_stored(archive* reader) {
  const char* format = archive_format_name(reader);
  return archive_format(reader) != ARCHIVE_FORMAT_ZIP ||
         (format != nullptr && std::string_view(format).ends_with("(uncompressed)"));
}

}  // namespace

void for_each_stored_member(Cursor& in, const std::function<void(Range)>& found) {
  const std::unique_ptr<archive, decltype(&archive_read_free)> reader(archive_read_new(), archive_read_free);
  if (!reader) throw std::bad_alloc();
  // Writers stream their members, so only the directory at the end of a zip archive has the sizes.
  archive_read_support_format_zip_seekable(reader.get());
  archive_read_support_format_tar(reader.get());
  archive_read_set_seek_callback(reader.get(), seek);
  if (archive_read_open2(reader.get(), &in, nullptr, read_block, skip, nullptr) != ARCHIVE_OK) return;

  const Range whole = in.range();
  std::uint64_t end = 0;
  while (true) {
    archive_entry* member = nullptr;
    // A name that the locale cannot spell is a warning.
    const int status = archive_read_next_header(reader.get(), &member);
    if (status != ARCHIVE_OK && status != ARCHIVE_WARN) return;
    if (!is_stored(reader.get())) continue;
    // The reader has just passed the member's header.
    const auto offset = static_cast<std::uint64_t>(archive_filter_bytes(reader.get(), 0));
    const auto bytes = static_cast<std::uint64_t>(archive_entry_size(member));
    if (offset < end || offset > whole.bytes || bytes > whole.bytes - offset) return;
    found({whole.offset + offset, bytes});
    end = offset + bytes;
  }
}

}  // namespace welter::storage
