#include "bundle/walk.hpp"

#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>

#include "bundle/limits.hpp"
#include "bundle/text.hpp"

namespace welter::bundle {
namespace {

struct stat status_of(const fs::path& path) {
  struct stat status = {};
  if (stat(path.c_str(), &status) == 0) return status;
  const int cause = errno;
  throw_system_error(lstat(path.c_str(), &status) == 0 ? "follow the link" : "open", path, cause);
}

class Walker {
 public:
  Manifest walk(const fs::path& root) {
    enter(root, "", status_of(root));
    std::ranges::sort(entries_, {}, &Entry::path);
    return std::move(entries_);
  }

 private:
  // NOLINTNEXTLINE(misc-no-recursion): no deeper than kMaxFolderDepth.
  void enter(const fs::path& folder, const std::string& prefix, const struct stat& folder_status) {
    const std::pair identity(folder_status.st_dev, folder_status.st_ino);
    if (std::ranges::count(ancestors_, identity) > 0)
      throw Error(shown(folder) + " is a link to a folder that holds it");
    if (ancestors_.size() > kMaxFolderDepth) {
      throw Error(fmt::format("{} is past the limit of {} nested folders", shown(folder), kMaxFolderDepth));
    }
    ancestors_.push_back(identity);
    std::error_code failure;
    for (fs::directory_iterator child(folder, failure); !failure && child != fs::directory_iterator();
         child.increment(failure)) {
      const fs::path& path = child->path();
      const struct stat status = status_of(path);
      const std::string name = prefix + path.filename().native();
      if (entries_.size() == kMaxFiles)
        throw Error(fmt::format("{} is past the limit of {} files", shown(path), kMaxFiles));
      if (S_ISDIR(status.st_mode)) {
        entries_.push_back({name, Storage::folder});
        enter(path, name + '/', status);
        continue;
      }
      if (!S_ISREG(status.st_mode)) throw Error(shown(path) + " is not a regular file or a folder");
      const auto bytes = static_cast<std::uint64_t>(status.st_size);
      if (bytes > kMaxFileBytes) throw Error(shown(path) + " is larger than the limit of 1 TiB for one file");
      entries_.push_back({name, Storage::copied, (status.st_mode & S_IXUSR) != 0, bytes});
    }
    if (failure) throw_system_error("list", folder, failure.value());
    ancestors_.pop_back();
  }

  Manifest entries_;
  std::vector<std::pair<dev_t, ino_t>> ancestors_;
};

}  // namespace

bool is_folder(const fs::path& path) { return S_ISDIR(status_of(path).st_mode); }

bool is_bundle_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path / kManifestName, ignored));
}

Manifest list_folder(const fs::path& folder) { return Walker().walk(folder); }

}  // namespace welter::bundle
