// A model's files as they were before any packing, whether they are ordinary now, a bundle, or a mix of the two.
#pragma once

#include "storage/read/stored_bundle.hpp"
#include "storage/read/walk.hpp"

namespace welter::storage {

/// It goes by what is on the disk. Manifests serve to check that, and to undo the marks of configs.
class Original {
 public:
  /// Of a folder or of one file. Reads headers alone. Throws if a packed file that a manifest lists is missing or is
  /// another one, unless its whole folder was deleted, or ordinary weights were saved over it.
  Original(fs::path path, Reach reach);

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] bool is_folder() const { return is_folder_; }
  /// With the original sizes, and without manifests. A single file has one entry, under its own name.
  [[nodiscard]] const Listing& listing() const { return listing_; }
  /// On files that are not as a manifest lists them.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

  /// Where a file is stored. For a link that a copy of the bundle has dropped, that is its target.
  [[nodiscard]] fs::path path_of(const std::string& name) const {
    return is_folder_ ? path_ / name_on_disk(name) : path_;
  }
  /// Null unless the file is packed now.
  [[nodiscard]] const TensorFile* packed(const std::string& name) const;
  [[nodiscard]] bool is_marked(const std::string& name) const { return unmarked_.contains(name); }

  /// Opens all that its packed files need, as reading them requires.
  void open_bases(BaseFinder& finder);
  /// The same, and throws if one of `bases` is not needed.
  void open_bases(const Bases& bases);
  /// A file's original bytes.
  [[nodiscard]] std::shared_ptr<const Source> open(const std::string& name) const;
  /// Closes a packed file, so that the disk gets its room back once it is replaced.
  void close(const std::string& name) { packed_.erase(name); }

 private:
  void open_packed(const Entry& entry, const std::optional<Manifests::Listed>& listed);
  void check_side_file(const Entry& entry, const Manifests::Listed& listed);
  void unmark(const Entry& entry);
  /// For the bundle in the folder `prefix`, which is empty or ends in a slash.
  void check_for_missing_files(const std::string& prefix);
  [[nodiscard]] const std::string& name_on_disk(const std::string& name) const;

  fs::path path_;
  bool is_folder_;
  Listing listing_;
  std::vector<std::string> warnings_;
  std::map<std::string, std::shared_ptr<TensorFile>> packed_;
  std::map<std::string, std::string> unmarked_;       ///< The original text of marked configs.
  std::map<std::string, std::string> dropped_links_;  ///< With their targets.
};

}  // namespace welter::storage
