#include "storage/read/current_manifest.hpp"

#include <fmt/core.h>

#include <set>

#include "base/text.hpp"
#include "storage/format/limits.hpp"
#include "storage/read/file_names.hpp"
#include "storage/read/packed_file.hpp"
#include "storage/read/walk.hpp"

namespace welter::storage {
namespace {

bool is_being_changed(const fs::path& folder) { return is_present(folder / kInPlaceName); }

}  // namespace

std::optional<fs::path> enclosing_bundle(const fs::path& folder) {
  for (fs::path root = resolved(folder); root != root.root_path(); root = root.parent_path()) {
    if (has_manifest(root)) return root;
  }
  return std::nullopt;
}

std::optional<BundlePart> part_of_bundle(const fs::path& path) {
  const fs::path real = is_folder(path) ? resolved(path) : folder_of(path) / path.filename();
  const std::optional<fs::path> root = has_manifest(real) ? std::nullopt : enclosing_bundle(real.parent_path());
  if (!root) return std::nullopt;
  BundlePart part = {*root, real.lexically_relative(*root)};
  bool is_listed = false;
  // A manifest that cannot be read may be anybody's, as in a shared folder.
  failure_of(
      [&] { is_listed = find_entry(read_manifest(InputFile(*root / kManifestName)).entries, part.path) != nullptr; });
  return is_listed ? std::optional(std::move(part)) : std::nullopt;
}

void catch_up(const fs::path& path, Entry& entry) {
  // A missing or damaged file keeps its entry, and is reported by whatever reads it.
  failure_of([&] {
    const InputFile file(path);
    if (looks_packed(file)) {
      entry.describe(read_index(file));
    } else if (entry.is_packed() || file.size() != entry.stored_bytes) {
      describe_side_file(file, file.size() != entry.original_bytes, entry);
    }
  });
}

Manifest current_manifest(const fs::path& root) {
  Manifest manifest = read_manifest(InputFile(root / kManifestName));
  if (!is_being_changed(root)) return manifest;
  for (Entry& entry : manifest.entries) {
    if (entry.has_own_bytes()) catch_up(root / entry.path, entry);
  }
  return manifest;
}

Manifest manifest_from_files(const fs::path& folder) {
  Manifest manifest = {list_folder(folder, Reach::own_files).entries};
  std::erase_if(manifest.entries, [](const Entry& entry) { return entry.path == kManifestName; });
  std::set<fs::path> marked_folders;
  for (Entry& entry : manifest.entries) {
    entry.link = Link::none;
    if (entry.storage == Storage::folder) continue;
    const InputFile file(folder / entry.path);
    if (!looks_packed(file)) continue;
    Index index;
    if (failure_of([&] { entry.describe(index = read_index(file)); })) {
      entry.storage = Storage::tensors;
      entry.stored_bytes = file.size();
      entry.checksum = kUnknownChecksum;
    }
    if (entry.storage == Storage::tensors && has_marked_config(folder, entry.path, index))
      marked_folders.insert(fs::path(entry.path).parent_path());
  }
  for (Entry& entry : manifest.entries) {
    if (entry.storage != Storage::copied) continue;
    describe_side_file(InputFile(folder / entry.path), marked_folders.contains(fs::path(entry.path).parent_path()),
                       entry);
  }
  return manifest;
}

void refuse_partly_packed(const fs::path& folder) {
  if (!is_being_changed(folder) || has_manifest(folder)) return;
  throw Error(shown(folder) + " is partly packed: finish with `welter pack --in-place` or `welter unpack --in-place`");
}

void refuse_lost_manifest(const fs::path& folder, const std::string& path, const Index& index) {
  // Version 1 does not say where a file was.
  if (is_being_changed(folder) || (index.seal.version > 1 && index.path != path)) return;
  throw Error(
      fmt::format("{} is incomplete: it has packed files, but its {} is missing", shown(folder), kManifestName));
}

bool has_marked_config(const fs::path& folder, const std::string& path, const Index& index) {
  return !is_being_changed(folder) || index.path != path;
}

void describe_side_file(const Source& source, bool may_be_marked, Entry& entry) {
  may_be_marked = may_be_marked && is_named_config(entry.path) && source.size() <= kMaxConfigBytes;
  entry.insertions = may_be_marked ? find_mark(source.read_all()) : std::vector<Insertion>();
  entry.storage = entry.insertions.empty() ? Storage::copied : Storage::edited;
  entry.original_bytes = entry.stored_bytes = source.size();
  for (const Insertion& insertion : entry.insertions) entry.original_bytes -= insertion.bytes;
  entry.lacks_checksum = true;
}

}  // namespace welter::storage
