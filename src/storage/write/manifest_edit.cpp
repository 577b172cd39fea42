#include "storage/write/manifest_edit.hpp"
#include "storage/read/recognise.hpp"

#include <algorithm>
#include <bit>

namespace welter::storage {

Permissions permissions_for_manifest(const Entries& entries, const PathOf& path_of) {
  std::optional<Permissions> widest;
  unsigned allowed = 0666;
  for (const Entry& entry : entries) {
    if (entry.storage == Storage::linked || !is_present(path_of(entry))) continue;
    const Permissions own = Permissions::for_copy_of(path_of(entry));
    if (entry.storage == Storage::folder) {
      allowed &= own.mode | 0600;
    } else if (!widest || std::popcount(own.mode & 0444) > std::popcount(widest->mode & 0444)) {
      widest = own;
    }
  }
  Permissions permissions = widest.value_or(Permissions());
  permissions.mode &= allowed;
  return permissions;
}

ManifestEdit::ManifestEdit(fs::path root, const Manifest& manifest)
    : root_(std::move(root)), base_sha256_(manifest.base_sha256) {
  for (const Entry& entry : manifest.entries) entries_[entry.path] = entry;
}

Entries ManifestEdit::entries() const {
  Entries entries;
  for (const auto& [path, entry] : entries_) entries.push_back(entry);
  return entries;
}

fs::path ManifestEdit::path_of(const Entry& entry) const {
  const auto waiting = waiting_.find(entry.path);
  return waiting != waiting_.end() ? waiting->second : root_ / entry.path;
}

void ManifestEdit::remove_if(const std::function<bool(const Entry&)>& is_removed) {
  std::map<std::string, Entry> kept;
  for (const auto& [path, entry] : entries_) {
    if (is_removed(entry)) {
      // That hash was of the base of the files as they were.
      if (entry.is_packed()) base_sha256_.reset();
    } else if (entry.link == Link::none || !is_removed(entries_.at(entry.target))) {
      kept[path] = entry;
    } else if (std::error_code ignored; fs::is_regular_file(fs::symlink_status(root_ / path, ignored))) {
      Entry& own = kept[path] = entry.storage == Storage::linked ? entries_.at(entry.target) : entry;
      own.path = path;
      own.link = Link::none;
    }
  }
  entries_ = std::move(kept);
}

void ManifestEdit::add(Entry entry, const fs::path& waiting) {
  for (fs::path folder = fs::path(entry.path).parent_path(); !folder.empty(); folder = folder.parent_path())
    entries_[folder] = {folder, Storage::folder};
  if (!waiting.empty()) waiting_[entry.path] = waiting;
  const std::string path = entry.path;
  entries_[path] = std::move(entry);
}

bool ManifestEdit::is_needed() const {
  return std::ranges::any_of(entries_, [&](const auto& named) {
    const Entry& entry = named.second;
    return entry.is_packed() ? is_packed_file(path_of(entry))
                             : entry.storage == Storage::edited && is_present(path_of(entry));
  });
}

std::uint64_t ManifestEdit::write(const fs::path& next, Work& work) {
  Work aside = work.aside();
  for (auto& [name, entry] : entries_) {
    if (std::exchange(entry.lacks_checksum, false))
      entry.checksum = copy_file(InputFile(path_of(entry)), discard, aside);
  }
  const Manifest manifest = {entries(), base_sha256_};
  const Permissions permissions =
      is_present(path())
          ? Permissions::for_replacing(path())
          : permissions_for_manifest(manifest.entries, [&](const Entry& entry) { return path_of(entry); });
  std::uint64_t bytes = 0;
  create_file(next, path(), permissions, [&](const Sink& sink) { bytes = write_manifest(manifest, sink); });
  return bytes;
}

}  // namespace welter::storage
