#include "base/writers.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <csignal>

namespace welter {
namespace {

/// The kernel grants a read lease only while nobody has the file open for writing, in whatever container. It gives no
/// answer about another user's file, or on a network file system.
std::optional<bool> ask_for_lease(const fs::path& path) {
  const Descriptor file(path, O_RDONLY | O_NONBLOCK, "open");
  struct statfs volume = {};
  if (fstatfs(file.get(), &volume) != 0) return std::nullopt;
  // NFS, CIFS and SMB2 refuse a lease that their server has not granted, as if the file had a writer.
  for (const std::uint32_t network : {0x6969U, 0xff534d42U, 0xfe534d42U}) {
    if (static_cast<std::uint32_t>(volume.f_type) == network) return std::nullopt;
  }
  // A writer that comes before the lease ends would raise SIGIO, which kills. SIGURG is ignored by default.
  if (fcntl(file.get(), F_SETSIG, SIGURG) != 0) return std::nullopt;
  if (fcntl(file.get(), F_SETLEASE, F_RDLCK) == 0) return false;
  return errno == EAGAIN ? std::optional(true) : std::nullopt;
}

/// Of the processes that this user may look at. Any of them may end meanwhile.
std::set<FileId> files_open_for_writing() {
  std::set<FileId> written;
  std::error_code gone;
  const fs::directory_iterator end;
  for (fs::directory_iterator process("/proc", gone); process != end; process.increment(gone)) {
    for (fs::directory_iterator open(process->path() / "fd", gone); open != end; open.increment(gone)) {
      // The mode of the link itself says how the file was opened.
      struct stat status = {};
      if (lstat(open->path().c_str(), &status) != 0 || (status.st_mode & S_IWUSR) == 0) continue;
      if (stat(open->path().c_str(), &status) == 0) written.emplace(status.st_dev, status.st_ino);
    }
  }
  return written;
}

}  // namespace

bool Writers::have_open(const InputFile& file) {
  if (const std::optional<bool> answer = ask_for_lease(file.path())) return *answer;
  if (!written_) written_ = files_open_for_writing();
  return written_->contains(file.id());
}

}  // namespace welter
