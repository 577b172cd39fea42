// A bundle on disk: a folder with a manifest, a folder inside or moved out of one, or one packed file.
#pragma once

#include "storage/read/base.hpp"
#include "storage/read/current_manifest.hpp"

namespace welter::storage {

class StoredBundle {
 public:
  /// Reads the manifest, or a single file's index. Throws if the path is not a bundle.
  StoredBundle(fs::path path, const Bases& bases);
  /// With a manifest from elsewhere.
  StoredBundle(fs::path path, Manifest manifest, const Bases& bases);

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] bool is_single_file() const { return is_single_file_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  /// A single file has one entry, under its own name.
  [[nodiscard]] const Entries& entries() const { return manifest_.entries; }
  [[nodiscard]] BaseFinder& finder() const { return *finder_; }

  [[nodiscard]] fs::path path_of(const Entry& entry) const;
  /// The entry that describes this one's stored bytes: itself, or for a link its target. It has the path at which to
  /// read them, which is the link's own unless a copy of the bundle has dropped the link.
  [[nodiscard]] Entry stored_form(const Entry& entry) const;
  /// Checks that a stored form's file is there, at its size.
  [[nodiscard]] InputFile open(const Entry& form) const;
  /// Checks that it is the file that the manifest lists. It opens nothing that the file needs.
  [[nodiscard]] TensorFile open_packed(const Entry& entry) const;

  /// Checks what can be seen at once: that the file is there, and a packed one's index and all that it needs.
  void require_restorable(const Entry& entry, Work& work) const;
  /// Reads what a delta uses of its base, and checks the SHA-256.
  void require_base_hash(const Entry& entry, Work& work) const;
  /// Gives `sink` an entry's original bytes, and checks every stored byte.
  void restore(const Entry& entry, const Sink& sink, Work& work) const;
  /// Checks the same without decoding, and so without a base.
  void check_stored_bytes(const Entry& entry, Work& work) const;

  /// Whether the entry is a tool's own file, as early bundles list, and is gone or changed. It warns then.
  [[nodiscard]] bool passes_over(const Entry& entry, Work& work) const;
  /// The files and folders that were added after packing, without what is in those folders.
  [[nodiscard]] std::vector<std::string> unlisted() const;
  /// Warns of those, except for the ones in `taken`; and of files that nothing can check.
  void warn_of_unlisted(Work& work, const std::set<std::string>& taken = {}) const;

  /// Where the bases of its files were. A file that cannot be opened has none.
  [[nodiscard]] std::vector<BasePlace> base_places() const;
  [[nodiscard]] Report report(const Work& work) const;

 private:
  void take_part(const BundlePart& part);
  void take_loose_files();
  /// A packed file with all that it needs. It stays open, since finding a base's tensors may mean reading them.
  [[nodiscard]] const TensorFile& ready(const Entry& entry) const;
  void restore_side_file(const Entry& form, const Sink& sink, Work& work) const;
  /// Calls `use` with the index and the origin of each delta among the files.
  void for_each_delta(const std::function<void(const Index&, const fs::path&)>& use) const;
  [[nodiscard]] fs::path origin_of(const Entry& entry) const;

  fs::path path_;
  bool is_single_file_;
  Manifest manifest_;
  std::uint64_t manifest_bytes_ = 0;
  std::map<std::string, fs::path> outside_targets_;  ///< Of the links that lead to another part of a larger bundle.
  std::unique_ptr<BaseFinder> finder_;
  mutable std::map<std::string, TensorFile> ready_;
};

/// Finds files in the manifests above them, and reads each manifest once.
class Manifests {
 public:
  struct Listed {
    const StoredBundle* bundle;
    const Entry* entry;
  };

  /// In the nearest manifest above the file. Throws if that is damaged.
  std::optional<Listed> find(const fs::path& file);

 private:
  std::map<fs::path, StoredBundle> bundles_;
};

}  // namespace welter::storage
