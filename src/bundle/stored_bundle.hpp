// A bundle on disk, whether a folder or one packed file.
#pragma once

#include "bundle/manifest.hpp"

namespace welter::bundle {

class StoredBundle {
 public:
  /// Reads the manifest, or a single file's index. Throws if the path is not a bundle.
  explicit StoredBundle(fs::path path);

  [[nodiscard]] bool is_single_file() const { return is_single_file_; }
  /// A single file has one entry, under its own name.
  [[nodiscard]] const Manifest& entries() const { return entries_; }

  /// Checks that the file is there, at its size.
  [[nodiscard]] InputFile open(const Entry& entry) const;
  /// Gives `sink` an entry's original bytes, and checks every stored byte.
  void restore(const Entry& entry, const Sink& sink, Work& work) const;

  /// Opens every file, so that one that is missing or cut off is noticed at once.
  void require_complete() const;
  /// Warns of files that were added to the folder after packing.
  void warn_of_strays(Work& work) const;
  [[nodiscard]] Report report(const Work& work) const;

 private:
  fs::path path_;
  bool is_single_file_;
  Manifest entries_;
  std::uint64_t manifest_bytes_ = 0;
};

}  // namespace welter::bundle
