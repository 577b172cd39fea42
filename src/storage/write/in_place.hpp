// What packing and unpacking in place have in common. Files are replaced one at a time, each in one step and only once
// its new form has been read back from the disk. Each file says by itself whether it is packed, so a run that was
// stopped needs no record: the folder stays readable, and either command goes on from there.
#pragma once

#include "storage/read/walk.hpp"
#include "storage/write/manifest_edit.hpp"
#include "storage/write/staging.hpp"

namespace welter::storage {

/// Where the new files of a bundle's folder wait. Its lock keeps all who change that folder apart.
inline fs::path work_folder_of(const fs::path& root) { return partial_folder_of(root / kManifestName); }

/// Tells readers that the manifest at `root` agrees with its files again.
void end_changes(const fs::path& root);

class InPlace {
 public:
  /// Takes the lock. `path` is a folder, a single file, or either of them inside a bundle.
  explicit InPlace(const fs::path& path);

  /// The folder whose manifest lists the files, or is going to; empty for a file on its own.
  [[nodiscard]] const fs::path& root() const { return root_; }
  /// What comes before the paths of the files in that manifest: empty, or ending in a slash.
  [[nodiscard]] const std::string& prefix() const { return prefix_; }
  /// Whether an entry of that manifest is the path itself or lies under it.
  [[nodiscard]] bool covers(const std::string& listed) const;
  /// The manifest as it stands, or an empty one.
  [[nodiscard]] Manifest manifest() const;

  /// Whether an earlier run was stopped before the manifest agreed with the files.
  [[nodiscard]] bool was_stopped() const { return was_stopped_; }

  /// Throws unless the listed files are all that replacing them would change.
  void refuse_links_outside(const Listing& listing) const;

  /// Writes the new form of a file into the work folder, and returns its path. It is read from the disk from then on.
  fs::path write_next(const fs::path& path, const Fill& fill);
  /// Puts that in the place of `old`, and of those of `other_names` that are hard links to it. Throws `Changed`, and
  /// replaces nothing, if a program has written to `old` or has it open for writing.
  void replace(const InputFile& old, const std::vector<fs::path>& other_names);
  /// Makes `path` a link to `target`. False if the file system has no such links.
  bool link(const fs::path& path, const fs::path& target, bool is_symbolic);
  /// Returns the bytes written.
  std::uint64_t replace_manifest(ManifestEdit& edit, Work& work);

  /// From now on, readers take the files as they find them. The calls above do this by themselves.
  void begin();
  /// Once the manifest agrees with the files again.
  void finish();

 private:
  InPlace(fs::path path, const std::optional<BundlePart>& part);
  /// Empty, and on the same volume as the files.
  [[nodiscard]] fs::path cleared_next() const;

  fs::path path_;
  fs::path root_;
  std::string part_;
  std::string prefix_;
  KeptFolderTime time_;  ///< Of the folder that holds the next member, which must go first.
  WorkFolder folder_;
  bool was_stopped_;
};

/// For each file of a listing that has hard links, the paths of those. Configs are left out: each has its own mark.
std::map<std::string, std::vector<fs::path>> hard_links_in(const fs::path& folder, const Entries& entries);

}  // namespace welter::storage
