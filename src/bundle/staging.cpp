#include "bundle/staging.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "bundle/text.hpp"
#include "codec/dispatch.hpp"

namespace welter::bundle {
namespace {

constexpr const char* kOutputName = "partial";
constexpr const char* kLockName = "lock";

[[noreturn]] void throw_exists(const fs::path& path) {
  throw Error(shown(path) + " already exists, and is left as it is");
}

fs::path parent_of(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }
fs::path under(const fs::path& root, const std::string& path) { return path.empty() ? root : root / path; }

bool is_inside(const fs::path& path, const fs::path& folder) {
  const auto resolved = [](const fs::path& unresolved) {
    std::error_code failure;
    fs::path result = fs::weakly_canonical(fs::absolute(unresolved), failure);
    if (failure) throw_system_error("resolve", unresolved, failure.value());
    return result;
  };
  const fs::path outer = resolved(folder);
  const fs::path inner = resolved(path);
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

fs::path checked_destination(const fs::path& source, fs::path destination) {
  if (destination.empty()) throw Error("the destination's path is empty");
  if (!destination.has_filename()) destination = destination.parent_path();
  std::error_code failure;
  if (fs::exists(fs::symlink_status(destination, failure))) throw_exists(destination);
  if (failure && failure.value() != ENOENT) throw_system_error("create", destination, failure.value());
  if (is_inside(destination, source)) {
    throw Error(
        fmt::format("{} is inside the source, {}: choose a place outside it", shown(destination), shown(source)));
  }
  fs::create_directories(parent_of(destination), failure);
  if (failure) throw_system_error("create the folder", parent_of(destination), failure.value());
  return destination;
}

fs::path sibling_of(const fs::path& destination) {
  const std::uint64_t name_checksum = codec::checksum(codec::bytes_of(destination.filename().native()));
  return parent_of(destination) / fmt::format(".welter-partial-{:016x}", name_checksum);
}

Descriptor claim(const fs::path& sibling, const fs::path& source, const fs::path& destination) {
  if (is_inside(source, sibling)) throw Error(shown(source) + " is what an interrupted run left, and is incomplete");
  if (mkdir(sibling.c_str(), 0777) != 0) {
    if (errno != EEXIST) throw_system_error("create", destination);
    struct stat status = {};
    if (lstat(sibling.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid()) {
      throw Error(
          fmt::format("cannot create {}: {} is in the way, and is not yours", shown(destination), shown(sibling)));
    }
  }
  const fs::path path = sibling / kLockName;
  Descriptor lock(path, O_RDWR | O_CREAT | O_NOFOLLOW, "create", 0600);
  // Some network file systems have no locks, and fail in other ways; writing goes ahead there. A lock on a file that
  // its last holder has just removed is no lock.
  struct stat status = {};
  if ((flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) || fstat(lock.get(), &status) != 0 ||
      status.st_nlink == 0) {
    throw Error(shown(destination) + " is being written by another process");
  }
  std::error_code failure;
  fs::remove_all(sibling / kOutputName, failure);
  if (failure) throw_system_error("clear", sibling, failure.value());
  return lock;
}

void sync_folder(const fs::path& folder) {
  const Descriptor descriptor(folder, O_RDONLY | O_DIRECTORY, "open");
  // EINVAL: this file system has no such thing.
  if (fsync(descriptor.get()) != 0 && errno != EINVAL) throw_system_error("write", folder);
}

/// Returns errno, or 0.
int rename_without_replacing(const fs::path& from, const fs::path& to, bool is_folder) {
  if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0) return 0;
  if (errno != EINVAL && errno != ENOSYS) return errno;
  // NFS and FUSE lack that flag. There the name is claimed with something empty, which is then replaced.
  if (is_folder ? mkdir(to.c_str(), 0700) != 0 : mknod(to.c_str(), S_IFREG | 0600, 0) != 0) return errno;
  if (std::rename(from.c_str(), to.c_str()) == 0) return 0;
  const int cause = errno;
  std::error_code ignored;
  fs::remove(to, ignored);
  return cause;
}

}  // namespace

Staging::Staging(const fs::path& source, const fs::path& destination)
    : destination_(checked_destination(source, destination)),
      sibling_(sibling_of(destination_)),
      lock_(claim(sibling_, source, destination_)) {}

Staging::~Staging() {
  // The lock goes last, and the folder only if it is empty, since from then on both may be another run's.
  std::error_code ignored;
  fs::remove_all(sibling_ / kOutputName, ignored);
  fs::remove(sibling_ / kLockName, ignored);
  { const Descriptor closing = std::move(lock_); }
  fs::remove(sibling_, ignored);
}

void Staging::add_folder(const std::string& path) {
  const fs::path& folder = folders_.emplace_back(under(sibling_ / kOutputName, path));
  if (mkdir(folder.c_str(), 0777) != 0) throw_system_error("create", under(destination_, path));
}

void Staging::add_file(const std::string& path, bool is_executable, const std::function<void(const Sink&)>& fill) {
  create_file(under(sibling_ / kOutputName, path), under(destination_, path), is_executable, fill);
}

void Staging::publish() {
  std::ranges::for_each(folders_, sync_folder);
  const int failure = rename_without_replacing(sibling_ / kOutputName, destination_, !folders_.empty());
  if (failure == EEXIST) throw_exists(destination_);
  if (failure != 0) throw_system_error("create", destination_, failure);
  sync_folder(parent_of(destination_));
}

}  // namespace welter::bundle
