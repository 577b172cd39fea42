#include "bundle/file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

#include "bundle/text.hpp"

namespace welter::bundle {
namespace {

struct stat status_of(const Descriptor& descriptor, const fs::path& path) {
  struct stat status = {};
  if (fstat(descriptor.get(), &status) != 0) throw_system_error("examine", path);
  return status;
}

[[noreturn]] void throw_changed(const fs::path& path) { throw Error(shown(path) + " changed while it was being read"); }

}  // namespace

void throw_system_error(std::string_view action, const fs::path& path, int cause) {
  throw Error(fmt::format("cannot {} {}: {}", action, shown(path), std::generic_category().message(cause)));
}

Descriptor::Descriptor(const fs::path& path, int flags, std::string_view action, unsigned mode)
    : number_(open(path.c_str(), flags | O_CLOEXEC, mode)) {
  if (number_ < 0) throw_system_error(action, path);
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

void Source::expect_inside(std::uint64_t offset, std::uint64_t count) const {
  codec::expect(offset <= size() && count <= size() - offset, "it is shorter than its contents say");
}

Bytes Source::view(std::uint64_t offset, std::uint64_t count, std::vector<std::byte>& scratch) const {
  expect_inside(offset, count);
  const MutableBytes bytes = codec::scratch_of(scratch, count);
  read(offset, bytes);
  return bytes;
}

void MemorySource::read(std::uint64_t offset, MutableBytes out) const {
  expect_inside(offset, out.size());
  std::ranges::copy(bytes_.subspan(offset, out.size()), out.begin());
}

Bytes MemorySource::view(std::uint64_t offset, std::uint64_t count, std::vector<std::byte>& /*scratch*/) const {
  expect_inside(offset, count);
  return bytes_.subspan(offset, count);
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(fs::path path) : path_(std::move(path)), descriptor_(path_, O_RDONLY | O_NONBLOCK, "open") {
  const struct stat status = status_of(descriptor_, path_);
  if (!S_ISREG(status.st_mode)) throw Error(shown(path_) + " is not a regular file");
  size_ = status.st_size;
  modified_ = {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

std::string InputFile::name() const { return shown(path_); }

void InputFile::read(std::uint64_t offset, MutableBytes out) const {
  expect_inside(offset, out.size());
  while (!out.empty()) {
    const ssize_t done = pread(descriptor_.get(), out.data(), out.size(), static_cast<off_t>(offset));
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) throw_system_error("read", path_);
    if (done == 0) throw_changed(path_);
    out = out.subspan(done);
    offset += done;
  }
}

void InputFile::require_unchanged() const {
  const struct stat status = status_of(descriptor_, path_);
  if (std::cmp_not_equal(status.st_size, size_) || modified_.first != status.st_mtim.tv_sec ||
      modified_.second != status.st_mtim.tv_nsec) {
    throw_changed(path_);
  }
}

void create_file(const fs::path& path, const fs::path& final_path, bool is_executable,
                 const std::function<void(const Sink&)>& fill) {
  const Descriptor file(path, O_WRONLY | O_CREAT | O_EXCL, "create", is_executable ? 0777 : 0666);
  fill([&](std::uint64_t offset, Bytes bytes) {
    while (!bytes.empty()) {
      const ssize_t done = pwrite(file.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (done < 0 && errno == EINTR) continue;
      if (done < 0) throw_system_error("write", final_path);
      bytes = bytes.subspan(done);
      offset += done;
    }
  });
  if (fsync(file.get()) != 0) throw_system_error("write", final_path);
}

}  // namespace welter::bundle
