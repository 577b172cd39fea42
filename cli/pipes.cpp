#include "pipes.hpp"
#include "base/text.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <memory>
#include <system_error>
#include <vector>

namespace welter::cli {
namespace {

namespace fs = std::filesystem;
using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

[[noreturn]] void throw_cannot(const std::string& what) {
  throw Error(fmt::format("cannot {}: {}", what, std::generic_category().message(errno)));
}

File open_file(const fs::path& path, const char* mode) {
  File file(std::fopen(path.c_str(), mode), std::fclose);
  if (!file) throw_cannot("open " + printable(path.native()));
  return file;
}

void copy_all(std::FILE* from, const char* name, const std::function<void(std::span<const std::byte>)>& write,
              const CallOptions& call) {
  std::vector<std::byte> buffer(1 << 20);
  while (std::feof(from) == 0) {
    const std::size_t count = std::fread(buffer.data(), 1, buffer.size(), from);
    if (std::ferror(from) != 0) throw_cannot(fmt::format("read {}", name));
    write(std::span(buffer).first(count));
    if (call.progress && !call.progress(0, 0)) throw Cancelled();
  }
}

}  // namespace

void require_output_pipe() {
  if (fcntl(STDOUT_FILENO, F_GETFD) < 0) throw_cannot("write to standard output");
  if (isatty(STDOUT_FILENO) != 0) throw Error("standard output is a terminal: send it to a file or a pipe");
  std::signal(SIGPIPE, SIG_IGN);
}

void write_to_pipe(std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  if (std::fwrite(bytes.data(), 1, bytes.size(), stdout) != bytes.size() || std::fflush(stdout) != 0) {
    throw_cannot("write to standard output");
  }
}

Spool::~Spool() {
  std::error_code ignored;
  if (!folder_.empty()) fs::remove_all(folder_, ignored);
}

const fs::path& Spool::folder() {
  if (!folder_.empty()) return folder_;
  std::string name = fs::temp_directory_path() / "welter-pipe-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw_cannot("create " + printable(name));
  return folder_ = name;
}

fs::path Spool::input(const fs::path& path, const CallOptions& call) {
  if (!is_pipe(path)) return path;
  if (fcntl(STDIN_FILENO, F_GETFD) < 0) throw_cannot("read standard input");
  if (isatty(STDIN_FILENO) != 0) throw Error("standard input is a terminal: give it a file or a pipe");
  fs::path spooled = folder() / "standard input";
  const File file = open_file(spooled, "wb");
  const auto write = [&](std::span<const std::byte> bytes) {
    if (std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() && std::fflush(file.get()) == 0) return;
    throw_cannot(fmt::format("keep standard input in {} (TMPDIR chooses the place)", printable(folder_.native())));
  };
  copy_all(stdin, "standard input", write, call);
  // A program that fails before it writes leaves its pipe empty.
  if (fs::file_size(spooled) == 0) throw Error("standard input is empty");
  return spooled;
}

fs::path Spool::output() { return folder() / "standard output"; }

void Spool::send_output(const CallOptions& call) {
  const File file = open_file(output(), "rb");
  copy_all(file.get(), "the temporary file", write_to_pipe, call);
}

}  // namespace welter::cli
