#include "storage/write/staging.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/text.hpp"
#include "storage/codec/dispatch.hpp"
#include "storage/format/manifest.hpp"

namespace welter::storage {
namespace {

constexpr const char* kOutputName = "partial";
constexpr const char* kLockName = "lock";

[[noreturn]] void throw_exists(const fs::path& path) {
  throw Error(shown(path) + " already exists, and is left as it is");
}

fs::path parent_of(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }
fs::path under(const fs::path& root, const std::string& path) { return path.empty() ? root : root / path; }

fs::path checked_destination(const fs::path& source, fs::path destination) {
  refuse_existing(destination);
  if (!destination.has_filename()) destination = destination.parent_path();
  std::error_code failure;
  if (is_inside(destination, source)) {
    throw Error(
        fmt::format("{} is inside the source, {}: choose a place outside it", shown(destination), shown(source)));
  }
  if (is_inside(source, partial_folder_of(destination)))
    throw Error(shown(source) + " is what an interrupted run left, and is incomplete");
  fs::create_directories(parent_of(destination), failure);
  if (failure) throw_system_error("create the folder", parent_of(destination), failure.value());
  return destination;
}

void create_own_folder(const fs::path& folder, const fs::path& subject) {
  if (mkdir(folder.c_str(), 0700) == 0) return;
  if (errno != EEXIST) throw_system_error("write", subject);
  struct stat status = {};
  if (lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid())
    throw Error(fmt::format("cannot write {}: {} is in the way, and is not yours", shown(subject), shown(folder)));
}

Descriptor open_lock(const fs::path& folder, const fs::path& subject) {
  create_own_folder(folder, subject);
  try {
    return {folder / kLockName, O_RDWR | O_CREAT | O_NOFOLLOW, "create", 0600};
  } catch (const Error&) {
    rmdir(folder.c_str());
    throw;
  }
}

/// Removes all but the lock. Returns the first error.
std::error_code clear(const fs::path& folder) {
  std::error_code failure;
  std::vector<fs::path> children;
  for (fs::directory_iterator child(folder, failure); child != fs::directory_iterator(); child.increment(failure))
    children.push_back(child->path());
  for (const fs::path& child : children) {
    if (!failure && child.filename() != kLockName) fs::remove_all(child, failure);
  }
  return failure;
}

/// Returns errno, or 0.
int rename_without_replacing(const fs::path& from, const fs::path& to, bool is_folder) {
  if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0) return 0;
  if (errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP && errno != EPERM) return errno;
  // NFS and FUSE lack that flag. There the name is claimed with something empty, which is then replaced.
  const int claim =
      is_folder ? mkdir(to.c_str(), 0700) : open(to.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (claim < 0) return errno;
  if (!is_folder) close(claim);
  if (std::rename(from.c_str(), to.c_str()) == 0) return 0;
  // A mounted object store refuses to replace anything, so there a plain rename is already safe.
  std::error_code ignored;
  fs::remove(to, ignored);
  return std::rename(from.c_str(), to.c_str()) == 0 ? 0 : errno;
}

}  // namespace

void refuse_existing(const fs::path& destination) {
  if (destination.empty()) throw Error("the destination's path is empty");
  refuse_url(destination);
  std::error_code failure;
  const fs::path& path = destination.has_filename() ? destination : destination.parent_path();
  if (fs::exists(fs::symlink_status(path, failure))) throw_exists(path);
  if (failure && failure.value() != ENOENT) throw_system_error("create", path, failure.value());
}

fs::path partial_folder_of(const fs::path& destination) {
  const std::uint64_t name_checksum = codec::checksum(bytes_of(destination.filename().native()));
  return parent_of(destination) / fmt::format(".welter-partial-{:016x}", name_checksum);
}

KeptFolderTime::KeptFolderTime(fs::path folder)
    : folder_(std::move(folder)), time_(fs::last_write_time(folder_, failure_)) {}

KeptFolderTime::~KeptFolderTime() {
  if (!failure_) fs::last_write_time(folder_, time_, failure_);
}

WorkFolder::WorkFolder(fs::path path, const fs::path& subject)
    : path_(std::move(path)), lock_(open_lock(path_, subject)) {
  // Some network file systems have no locks, and fail in other ways; writing goes ahead there. A lock on a file that
  // its last holder has just removed is no lock.
  struct stat status = {};
  if ((flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) || fstat(lock_.get(), &status) != 0 ||
      status.st_nlink == 0) {
    throw Error(shown(subject) + " is being written by another process");
  }
  if (const std::error_code failure = clear(path_)) throw_system_error("clear", path_, failure.value());
}

WorkFolder::~WorkFolder() {
  if (is_kept_) return;
  clear(path_);
  // The lock goes last, and the folder only if it is empty, since from then on both may be another run's.
  unlink((path_ / kLockName).c_str());
  { const Descriptor closing = std::move(lock_); }
  rmdir(path_.c_str());
}

void replace_file(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) throw_system_error("replace", to);
  sync_folder(parent_of(to));
}

Staging::Staging(const fs::path& source, const fs::path& destination)
    : destination_(checked_destination(source, destination)),
      sibling_(partial_folder_of(destination_), destination_),
      output_(sibling_.path() / kOutputName) {}

void Staging::add_folder(const std::string& path, const fs::path& original) {
  // Its owner must be able to fill it, and to delete it.
  Permissions usable = Permissions::for_copy_of(original);
  usable.mode |= 0700;
  const fs::path& folder = folders_.emplace_back(under(output_, path), fs::last_write_time(original)).first;
  if (mkdir(folder.c_str(), usable.creation_mode()) != 0) throw_system_error("create", under(destination_, path));
  usable.apply(Descriptor(folder, O_RDONLY | O_DIRECTORY, "open").get());
}

void Staging::add_file(const std::string& path, const Permissions& permissions, const Fill& fill) {
  create_file(under(output_, path), under(destination_, path), permissions, fill);
}

void Staging::add_copy(const std::string& path, const std::string& original, Work& work) {
  Work aside = work.aside();
  add_file(path, Permissions::for_copy_of(output_ / original),
           [&](const Sink& sink) { copy_file(InputFile(output_ / original), sink, aside); });
}

bool Staging::add_link(const std::string& path, const std::string& target, bool is_symbolic) {
  const fs::path relative = fs::path(target).lexically_relative(fs::path(path).parent_path());
  return create_link(output_ / path, is_symbolic ? relative : output_ / target, is_symbolic);
}

void Staging::publish() {
  for (const auto& [folder, time] : folders_) {
    std::error_code unsupported;
    fs::last_write_time(folder, time, unsupported);
    sync_folder(folder);
  }
  const int failure = rename_without_replacing(output_, destination_, !folders_.empty());
  if (failure == EEXIST) throw_exists(destination_);
  if (failure != 0) throw_system_error("create", destination_, failure);
  sync_folder(parent_of(destination_));
}

}  // namespace welter::storage
