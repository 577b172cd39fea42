// Making the next manifest of a folder in which some files change.
#pragma once

#include <map>

#include "storage/read/current_manifest.hpp"

namespace welter::storage {

using PathOf = std::function<fs::path(const Entry&)>;

/// A manifest tells the names, sizes and checksums of its files. So it gets the permissions of the most readable of
/// them, and is closed to anyone who may not list one of its folders.
Permissions permissions_for_manifest(const Entries& entries, const PathOf& path_of);

class ManifestEdit {
 public:
  ManifestEdit(fs::path root, const Manifest& manifest);

  [[nodiscard]] const fs::path& root() const { return root_; }
  [[nodiscard]] fs::path path() const { return root_ / kManifestName; }
  [[nodiscard]] Entries entries() const;

  /// A hard link to a removed file still has the old bytes, and takes over its entry. Other links to it go too.
  void remove_if(const std::function<bool(const Entry&)>& is_removed);
  /// Adds or replaces an entry, and adds the folders above it. If the file is not at its path yet, it is at `waiting`.
  void add(Entry entry, const fs::path& waiting = {});

  /// Whether it lists a packed file or a marked config that is there. A manifest that does not has no use.
  [[nodiscard]] bool is_needed() const;

  /// Reads the files whose entries lack a checksum, and writes the manifest to `next`, to take the place of `path`.
  /// Returns the bytes written.
  std::uint64_t write(const fs::path& next, Work& work);

 private:
  [[nodiscard]] fs::path path_of(const Entry& entry) const;

  fs::path root_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, fs::path> waiting_;
  std::optional<Sha256> base_sha256_;
};

}  // namespace welter::storage
