// Making a file or folder appear whole or not at all.
#pragma once

#include "base/file.hpp"
#include "base/work.hpp"

namespace welter::storage {

/// Throws if a destination is a URL, or is taken.
void refuse_existing(const fs::path& destination);

/// The hidden sibling in which a destination is prepared.
fs::path partial_folder_of(const fs::path& destination);

/// In one step, and on the disk when it returns.
void replace_file(const fs::path& from, const fs::path& to);

/// Puts a folder's time of modification back when it goes out of scope. Trainers go by those times to tell which
/// checkpoints are the oldest, and delete those.
class KeptFolderTime {
 public:
  explicit KeptFolderTime(fs::path folder);
  KeptFolderTime(const KeptFolderTime&) = delete;
  KeptFolderTime& operator=(const KeptFolderTime&) = delete;
  ~KeptFolderTime();

 private:
  fs::path folder_;
  std::error_code failure_;
  fs::file_time_type time_;
};

/// A private, locked folder for files that are not complete yet. It starts empty, whatever a killed run left in it.
class WorkFolder {
 public:
  /// Throws if another process is writing `subject` through it.
  WorkFolder(fs::path path, const fs::path& subject);
  WorkFolder(const WorkFolder&) = delete;
  WorkFolder& operator=(const WorkFolder&) = delete;
  ~WorkFolder();

  [[nodiscard]] const fs::path& path() const { return path_; }
  /// While it is kept, the destructor leaves it as it is.
  void keep(bool is_kept) { is_kept_ = is_kept; }

 private:
  fs::path path_;
  Descriptor lock_;
  bool is_kept_ = false;
};

/// Output is built inside a hidden sibling of its destination, and renamed into place when it is all on the disk.
/// The sibling is locked while in use and named after the destination, so a rerun clears what a killed run left.
class Staging {
 public:
  /// Throws if the destination exists, lies inside `source`, or is being written by another process.
  Staging(const fs::path& source, const fs::path& destination);

  // `path` is relative to the destination, and empty for the destination itself.
  /// It gets the permissions and the time of `original`, for the reason given at `KeptFolderTime`.
  void add_folder(const std::string& path, const fs::path& original);
  void add_file(const std::string& path, const Permissions& permissions, const Fill& fill);
  /// Of a file that was added before.
  void add_copy(const std::string& path, const std::string& original, Work& work);
  /// To a file that was added before. False if the file system has no such links.
  bool add_link(const std::string& path, const std::string& target, bool is_symbolic);

  /// Never replaces anything.
  void publish();

 private:
  fs::path destination_;
  WorkFolder sibling_;
  fs::path output_;
  std::vector<std::pair<fs::path, fs::file_time_type>> folders_;
};

}  // namespace welter::storage
