#include "base/file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <system_error>

#include "base/text.hpp"

namespace welter {
namespace {

struct stat status_of(const Descriptor& descriptor, const fs::path& path) {
  struct stat status = {};
  if (fstat(descriptor.get(), &status) != 0) throw_system_error("examine", path);
  return status;
}

[[noreturn]] void throw_changed(const fs::path& path) {
  throw Changed(shown(path) + " changed while it was being read");
}

void require_same(const Descriptor& descriptor, const fs::path& path, std::uint64_t size,
                  std::pair<std::int64_t, std::int64_t> modified) {
  const struct stat status = status_of(descriptor, path);
  if (std::cmp_not_equal(status.st_size, size) || modified.first != status.st_mtim.tv_sec ||
      modified.second != status.st_mtim.tv_nsec) {
    throw_changed(path);
  }
}

constexpr int kMostKeptFiles = 128;

class KeptDescriptor : public Descriptor {
 public:
  static inline std::atomic<int> count = 0;

  explicit KeptDescriptor(Descriptor descriptor) : Descriptor(std::move(descriptor)) { ++count; }
  KeptDescriptor(const KeptDescriptor&) = delete;
  KeptDescriptor& operator=(const KeptDescriptor&) = delete;
  ~KeptDescriptor() { --count; }
};

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
Descriptor open_to_read(const fs::path& path) { return {path, O_RDONLY | O_NONBLOCK, "open"}; }

}  // namespace

void throw_system_error(std::string_view action, const fs::path& path, int cause) {
  throw Error(fmt::format("cannot {} {}: {}", action, shown(path), std::generic_category().message(cause)));
}

Descriptor::Descriptor(const fs::path& path, int flags, std::string_view action, unsigned mode)
    : number_(open(path.c_str(), flags | O_CLOEXEC, mode)) {
  if (number_ < 0) throw_system_error(action, path);
  // With a standard stream closed, the file would get its number, and then whatever is printed.
  if (number_ > STDERR_FILENO) return;
  const int moved = fcntl(number_, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  const int cause = errno;
  close(std::exchange(number_, moved));
  if (moved < 0) throw_system_error(action, path, cause);
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

void Source::expect_inside(std::uint64_t offset, std::uint64_t count) const {
  expect(offset <= size() && count <= size() - offset, "it is shorter than its contents say");
}

Bytes Source::view(std::uint64_t offset, std::uint64_t count, std::vector<std::byte>& scratch) const {
  expect_inside(offset, count);
  const MutableBytes bytes = scratch_of(scratch, count);
  read(offset, bytes);
  return bytes;
}

std::string Source::read_all() const {
  std::string text(size(), '\0');
  read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

void MemorySource::read(std::uint64_t offset, MutableBytes out) const {
  expect_inside(offset, out.size());
  std::ranges::copy(bytes_.subspan(offset, out.size()), out.begin());
}

Bytes MemorySource::view(std::uint64_t offset, std::uint64_t count, std::vector<std::byte>& /*scratch*/) const {
  expect_inside(offset, count);
  return bytes_.subspan(offset, count);
}

InputFile::InputFile(fs::path path) : path_(std::move(path)) {
  Descriptor opened = open_to_read(path_);
  const struct stat status = status_of(opened, path_);
  if (!S_ISREG(status.st_mode)) throw Error(shown(path_) + " is not a regular file");
  id_ = {status.st_dev, status.st_ino};
  size_ = status.st_size;
  modified_ = {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  if (KeptDescriptor::count < kMostKeptFiles) {
    kept_ = std::make_shared<KeptDescriptor>(std::move(opened));
  } else {
    absolute_path_ = fs::absolute(path_);
  }
}

std::shared_ptr<const Descriptor> InputFile::descriptor() const {
  if (kept_) return kept_;
  auto opened = std::make_shared<Descriptor>(open_to_read(absolute_path_));
  require_same(*opened, path_, size_, modified_);
  return opened;
}

std::string InputFile::name() const { return shown(path_); }

void InputFile::read(std::uint64_t offset, MutableBytes out) const {
  expect_inside(offset, out.size());
  const std::shared_ptr<const Descriptor> file = descriptor();
  while (!out.empty()) {
    const ssize_t done = pread(file->get(), out.data(), out.size(), static_cast<off_t>(offset));
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) throw_system_error("read", path_);
    if (done == 0) throw_changed(path_);
    out = out.subspan(done);
    offset += done;
  }
}

void InputFile::require_unchanged() const { require_same(*descriptor(), path_, size_, modified_); }

void InputFile::require_in_place() const {
  struct stat status = {};
  if (stat(path_.c_str(), &status) != 0 || FileId(status.st_dev, status.st_ino) != id_) throw_changed(path_);
  require_unchanged();
}

bool gives_same_bytes(const Fill& fill, const Source& source) {
  // It goes on after a difference: damage outranks that, and a copied file's checksum is known only at its end.
  std::atomic<bool> differs = false;
  fill([&](std::uint64_t offset, Bytes bytes) {
    // Both sides may be decoded, and then into the same buffer of this thread.
    thread_local std::string given;
    thread_local std::vector<std::byte> scratch;
    given = text_of(bytes);
    if (text_of(source.view(offset, bytes.size(), scratch)) != given) differs = true;
  });
  return !differs;
}

void create_file(const fs::path& path, const fs::path& final_path, const Permissions& permissions, const Fill& fill) {
  const Descriptor file(path, O_WRONLY | O_CREAT | O_EXCL, "create", permissions.creation_mode());
  permissions.apply(file.get());
  fill([&](std::uint64_t offset, Bytes bytes) {
    while (!bytes.empty()) {
      const ssize_t done = pwrite(file.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (done < 0 && errno == EINTR) continue;
      if (done < 0) throw_system_error("write", final_path);
      bytes = bytes.subspan(done);
      offset += done;
    }
  });
  sync_file(file, final_path);
}

void sync_file(const Descriptor& file, const fs::path& final_path) {
  if (fsync(file.get()) != 0) throw_system_error("write", final_path);
}

bool create_link(const fs::path& path, const fs::path& target, bool is_symbolic) {
  return (is_symbolic ? symlink(target.c_str(), path.c_str()) : link(target.c_str(), path.c_str())) == 0;
}

void remove_file(const fs::path& path) {
  if (unlink(path.c_str()) != 0 && errno != ENOENT) throw_system_error("remove", path);
}

void sync_folder(const fs::path& folder) {
  const Descriptor descriptor(folder, O_RDONLY | O_DIRECTORY, "open");
  if (fsync(descriptor.get()) == 0) return;
  // Network file systems and mounted object stores each have their own way to say that they lack it.
  for (const int lacking : {EINVAL, ENOSYS, EOPNOTSUPP, EBADF, EACCES, EPERM, EISDIR}) {
    if (errno == lacking) return;
  }
  throw_system_error("write", folder);
}

void refuse_url(const fs::path& path) {
  const std::string& text = path.native();
  const std::size_t end = text.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+.-");
  if (end == 0 || end == std::string::npos || text.compare(end, 2, ":/") != 0) return;
  // Python's Path drops the second slash.
  if (text.compare(end, 3, "://") != 0 && is_present(text.substr(0, end + 1))) return;
  throw Error(shown(path) + " is a URL, and Welter takes only paths: mount it, copy it, or use a pipe (-)");
}

bool is_folder(const fs::path& path) {
  refuse_url(path);
  struct stat status = {};
  if (stat(path.c_str(), &status) == 0) return S_ISDIR(status.st_mode);
  const int cause = errno;
  throw_system_error(lstat(path.c_str(), &status) == 0 ? "follow the link" : "open", path, cause);
}

fs::path resolved(const fs::path& path) {
  std::error_code failure;
  fs::path result = fs::weakly_canonical(fs::absolute(path), failure);
  if (failure) throw_system_error("resolve", path, failure.value());
  return result.has_filename() ? result : result.parent_path();
}

std::vector<fs::path> steps_to(const fs::path& path) {
  constexpr std::size_t kMostLinks = 40;  // The kernel's limit.
  std::vector<fs::path> steps;
  std::deque<fs::path> parts;
  const auto prepend = [&](const fs::path& more) { parts.insert(parts.begin(), more.begin(), more.end()); };
  prepend(fs::absolute(path));
  fs::path here;
  while (!parts.empty()) {
    const fs::path part = std::move(parts.front());
    parts.pop_front();
    if (part.empty() || part == ".") continue;
    here = part == ".." ? here.parent_path() : here / part;
    std::error_code not_a_link;
    const fs::path target = fs::read_symlink(here, not_a_link);
    if (not_a_link) continue;
    if (steps.size() == kMostLinks) throw_system_error("follow the link", path, ELOOP);
    steps.push_back(std::exchange(here, here.parent_path()));
    prepend(target);
  }
  steps.push_back(here);
  return steps;
}

bool is_inside(const fs::path& path, const fs::path& folder) {
  const fs::path outer = resolved(folder);
  const fs::path inner = resolved(path);
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

fs::path folder_of(const fs::path& path) {
  const fs::path name = path.filename();
  if (name.empty() || name == "." || name == "..") return resolved(path).parent_path();
  return resolved(path.has_parent_path() ? path.parent_path() : ".");
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::status(path, ignored).type() != fs::file_type::not_found;
}

}  // namespace welter
