// Reading and writing at offsets. Files are never mapped: memory stays bounded, and a file that shrinks gives an error
// instead of a signal.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "base/bytes.hpp"
#include "base/permissions.hpp"

namespace welter {

namespace fs = std::filesystem;

/// Throws "cannot `action` `path`: cause", with errno's cause unless given another.
[[noreturn]] void throw_system_error(std::string_view action, const fs::path& path, int cause = errno);

/// A file was written to, or replaced, while it was being read.
class Changed : public Error {
 public:
  using Error::Error;
};

/// A file's device and inode.
using FileId = std::pair<std::uint64_t, std::uint64_t>;

class Descriptor {
 public:
  /// As open(2). `action` is for the message.
  Descriptor(const fs::path& path, int flags, std::string_view action, unsigned mode = 0);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

/// Bytes in a file or in memory, which any number of threads may read.
class Source {
 public:
  virtual ~Source() = default;

  /// Its name in messages.
  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual std::uint64_t size() const = 0;
  /// Throws `Damaged` on a range that is not inside.
  virtual void read(std::uint64_t offset, MutableBytes out) const = 0;
  /// The same, into `scratch` unless the bytes are in memory already.
  virtual Bytes view(std::uint64_t offset, std::uint64_t count, std::vector<std::byte>& scratch) const;
  [[nodiscard]] std::string read_all() const;
  /// Throws `Changed` if something has written to it since it was opened.
  virtual void require_unchanged() const {}

 protected:
  void expect_inside(std::uint64_t offset, std::uint64_t count) const;
};

class MemorySource final : public Source {
 public:
  MemorySource(Bytes bytes, std::string name) : bytes_(bytes), name_(std::move(name)) {}

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] std::uint64_t size() const override { return bytes_.size(); }
  void read(std::uint64_t offset, MutableBytes out) const override;
  Bytes view(std::uint64_t offset, std::uint64_t count, std::vector<std::byte>& scratch) const override;

 private:
  Bytes bytes_;
  std::string name_;
};

/// A model may have more shards than a process may have open files. So only the first 128 of these keep their file
/// open, and the others open it again for each read.
class InputFile final : public Source {
 public:
  /// Follows links. Throws on anything but a regular file.
  explicit InputFile(fs::path path);

  [[nodiscard]] std::string name() const override;
  [[nodiscard]] std::uint64_t size() const override { return size_; }
  void read(std::uint64_t offset, MutableBytes out) const override;
  void require_unchanged() const override;
  /// Also throws `Changed` if its path leads to another file by now, or to none.
  void require_in_place() const;

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] FileId id() const { return id_; }

 private:
  [[nodiscard]] std::shared_ptr<const Descriptor> descriptor() const;

  fs::path path_;
  fs::path absolute_path_;
  std::shared_ptr<const Descriptor> kept_;
  FileId id_;
  std::uint64_t size_ = 0;
  std::pair<std::int64_t, std::int64_t> modified_;
};

/// Takes bytes for an offset, in any order and from several threads at once.
using Sink = std::function<void(std::uint64_t offset, Bytes bytes)>;

/// Writes a whole file.
using Fill = std::function<void(const Sink&)>;

/// Whether all that `fill` writes is what `source` has in the same place.
bool gives_same_bytes(const Fill& fill, const Source& source);

inline void discard(std::uint64_t /*offset*/, Bytes /*bytes*/) {}

/// Creates a file that must not exist, has `fill` write it, and waits until it is on the disk. Messages call it
/// `final_path`.
void create_file(const fs::path& path, const fs::path& final_path, const Permissions& permissions, const Fill& fill);

/// Waits until an open file is on the disk. Messages call it `final_path`.
void sync_file(const Descriptor& file, const fs::path& final_path);

/// Makes `path` a link to `target`. False, with errno set, if the file system has no such links.
bool create_link(const fs::path& path, const fs::path& target, bool is_symbolic);

/// Removes a file or a link, if it is there.
void remove_file(const fs::path& path);

/// Waits until a folder's list of files is on the disk, where the file system has such a thing.
void sync_folder(const fs::path& folder);

/// Throws on `scheme://...`, which would otherwise be taken for a folder named `scheme:`.
void refuse_url(const fs::path& path);

/// Follows links, and throws if there is nothing at the path.
bool is_folder(const fs::path& path);

/// Absolute, and with links followed as far as the path exists.
fs::path resolved(const fs::path& path);

/// The real path of each symbolic link that is followed on the way to `path`, and last that of where the way ends.
std::vector<fs::path> steps_to(const fs::path& path);

/// Whether `path` is `folder` or lies in it, with links followed.
bool is_inside(const fs::path& path, const fs::path& folder);

/// The folder that holds `path`, absolute and with links followed. `path` itself may be a link, or not exist.
fs::path folder_of(const fs::path& path);

bool is_present(const fs::path& path);

}  // namespace welter
