#include "storage/read/walk.hpp"

#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "base/text.hpp"
#include "storage/format/limits.hpp"
#include "storage/format/safetensors.hpp"
#include "storage/read/file_names.hpp"
#include "storage/read/hub.hpp"
#include "storage/read/journal.hpp"
#include "storage/read/secrets.hpp"

namespace welter::storage {
namespace {

/// Every name that Welter gives to its own temporary files starts with this.
constexpr std::string_view kOwnPrefix = ".welter-";

constexpr std::string_view kToolsOwn = "is a tool's own";
constexpr std::string_view kSecret = "may hold a password or a key";
constexpr std::string_view kLeaves = "is a link that leaves the folder";
constexpr std::string_view kBehindLink = "lies behind a link that leaves the folder";

struct stat status_of(const fs::path& path) {
  struct stat status = {};
  if (stat(path.c_str(), &status) == 0) return status;
  const int cause = errno;
  throw_system_error(lstat(path.c_str(), &status) == 0 ? "follow the link" : "open", path, cause);
}

/// Whether a file outside the folder is weights, by its first bytes as well as its name: a `.bin` may be a data set.
/// One that is missing counts, so that it is reported as an error.
bool holds_weights(const fs::path& path) {
  std::error_code ignored;
  if (!is_named_as_weights(path) || !fs::is_regular_file(path, ignored)) return is_named_as_weights(path);
  const InputFile file(path);
  std::vector<std::byte> scratch;
  const std::string_view start = text_of(file.view(0, std::min<std::uint64_t>(file.size(), 512), scratch));
  // Zip, pickle, GGUF, NumPy, HDF5, Git LFS pointers, TensorFlow Lite and tar.
  for (const auto& [offset, mark] : {std::pair(0U, "PK\3\4"),
                                     {0, "\x80\2"},
                                     {0, "\x80\3"},
                                     {0, "\x80\4"},
                                     {0, "\x80\5"},
                                     {0, "GGUF"},
                                     {0, "\x93NUMPY"},
                                     {0, "\x89HDF"},
                                     {0, "version https://git-lfs"},
                                     {4, "TFL3"},
                                     {257, "ustar"}}) {
    if (start.size() > offset && start.substr(offset).starts_with(mark)) return true;
  }
  const bool has_header =
      start.size() > kLengthBytes && integer_at<std::uint64_t>(bytes_of(start).data()) < file.size();
  if (is_named_safetensors(path) && has_header) return true;
  // Some formats have no mark. Large files of those count, but a `.bin` only if its name says that it is a model.
  const std::string name = path.filename();
  return file.size() >= 1 << 20 && (path.extension() != ".bin" || name.find("model") != std::string::npos);
}

/// Whether a folder is a model, or a component of one, and not just a folder with some `.bin` file in it.
bool holds_model(const fs::path& folder) {
  const bool has_config = is_present(folder / "config.json");
  std::error_code ignored;
  for (fs::directory_iterator child(folder, ignored); child != fs::directory_iterator(); child.increment(ignored)) {
    if (is_named_safetensors(child->path()) || (has_config && is_named_as_weights(child->path()))) return true;
  }
  return false;
}

class Walker {
 public:
  Walker(const fs::path& root, Reach reach) : root_(root), real_root_(fs::canonical(root)), reach_(reach) {}

  Listing walk() && {
    enter(root_, "", status_of(root_), false);
    for (auto& [identity, names] : names_) secrets_.contains(identity.first) ? leave_out(names) : link_together(names);
    std::erase_if(listing_.entries, [](const Entry& entry) { return entry.path.empty(); });
    std::ranges::sort(listing_.entries, {}, &Entry::path);
    std::ranges::sort(listing_.left_out, {}, &LeftOut::path);
    return std::move(listing_);
  }

 private:
  struct Name {
    bool is_symbolic;
    std::size_t entry;
  };

  /// For the other names of a secret. It leaves their entries without a path.
  void leave_out(const std::vector<Name>& names) {
    for (const Name& name : names)
      listing_.left_out.push_back({std::exchange(listing_.entries[name.entry].path, ""), kSecret});
  }

  /// The target is the file itself if it is in the folder, or else the first link to it.
  void link_together(std::vector<Name>& names) {
    Entries& entries = listing_.entries;
    std::ranges::sort(names, {},
                      [&](const Name& name) { return std::tie(name.is_symbolic, entries[name.entry].path); });
    const Name& first = names[0];
    if (first.is_symbolic) listing_.outside_links.push_back(entries[first.entry].path);
    for (const Name& name : std::span(names).subspan(1)) {
      entries[name.entry].link = name.is_symbolic && !first.is_symbolic ? Link::symbolic : Link::hard;
      entries[name.entry].target = entries[first.entry].path;
    }
  }

  /// Whether a real path lies in the folder, and not in a part of it that is left out. git-annex keeps a folder's own
  /// files inside `.git`.
  [[nodiscard]] bool is_listed_place(const fs::path& real) const {
    if (!is_inside(real, real_root_)) return false;
    const fs::path inner = real.lexically_relative(real_root_);
    return inner.native().starts_with(".git/annex/objects/") ||
           (!is_tools_own(inner.native()) && std::ranges::none_of(inner, is_named_as_secret));
  }

  /// Empty for a link that is followed.
  [[nodiscard]] std::string_view reason_against_link(const fs::path& link) const {
    const std::vector<fs::path> steps = steps_to(link);
    const fs::path& target = steps.back();
    std::error_code ignored;
    if (fs::is_directory(target, ignored)) {
      if (reach_ == Reach::own_files) return "is a link to a folder";
      return is_listed_place(target) || is_in_hub_snapshot(target) || holds_model(target) ? "" : kLeaves;
    }
    if (is_named_as_secret(target) || is_named_as_secret(target.parent_path())) return kSecret;
    if (is_in_hub_snapshot(steps[0]) || std::ranges::any_of(steps, is_hub_blob) || holds_weights(link)) return "";
    if (!is_present(target)) return "is a link that leads nowhere";
    return is_listed_place(target) ? "" : kLeaves;
  }

  /// Empty for what is listed. Of a model outside the folder, only the weights and what describes them are.
  [[nodiscard]] std::string_view reason_against(const fs::directory_entry& child, bool is_outside) const {
    const fs::path& path = child.path();
    std::error_code ignored;
    const bool is_subfolder = child.is_directory(ignored);
    if (is_tools_own(path.filename().native())) return kToolsOwn;
    if (is_named_as_secret(path)) return kSecret;
    const bool describes_weights =
        is_named_config(path) || is_named_shard_index(path) || path.filename() == kManifestName;
    if (is_outside && (is_subfolder || !(describes_weights || holds_weights(path)))) return kBehindLink;
    if (child.is_symlink(ignored)) {
      if (const std::string_view reason = reason_against_link(path); !reason.empty()) return reason;
    }
    if (is_subfolder && reach_ == Reach::own_files && has_manifest(path)) return "is a bundle of its own";
    return child.is_regular_file(ignored) && holds_private_key(path) ? kSecret : "";
  }

  // NOLINTNEXTLINE(misc-no-recursion): no deeper than kMaxFolderDepth.
  void enter(const fs::path& folder, const std::string& prefix, const struct stat& folder_status, bool is_outside) {
    const FileId identity(folder_status.st_dev, folder_status.st_ino);
    if (std::ranges::count(ancestors_, identity) > 0)
      throw Error(shown(folder) + " is a link to a folder that holds it");
    if (ancestors_.size() > kMaxFolderDepth) {
      throw Error(fmt::format("{} is past the limit of {} nested folders", shown(folder), kMaxFolderDepth));
    }
    ancestors_.push_back(identity);
    const fs::path real_folder = fs::canonical(folder);
    finish_journal_in(real_folder);
    Entries& entries = listing_.entries;
    std::error_code failure;
    for (fs::directory_iterator child(folder, failure); !failure && child != fs::directory_iterator();
         child.increment(failure)) {
      const fs::path& path = child->path();
      const std::string name = prefix + path.filename().native();
      if (path.filename().native().starts_with(kOwnPrefix)) continue;
      if (const std::string_view reason = reason_against(*child, is_outside); !reason.empty()) {
        listing_.left_out.push_back({name, reason});
        struct stat own = {};
        if (reason == kSecret && lstat(path.c_str(), &own) == 0 && own.st_nlink > 1)
          secrets_.emplace(own.st_dev, own.st_ino);
        continue;
      }
      const struct stat status = status_of(path);
      const bool is_symbolic = child->is_symlink(failure);
      if (entries.size() == kMaxFiles)
        throw Error(fmt::format("{} is past the limit of {} files", shown(path), kMaxFiles));
      if (S_ISDIR(status.st_mode)) {
        entries.push_back({name, Storage::folder});
        const fs::path real = fs::canonical(path);
        enter(path, name + '/', status, is_symbolic && !is_listed_place(real) && !is_in_hub_snapshot(real));
        continue;
      }
      if (!S_ISREG(status.st_mode)) throw Error(shown(path) + " is not a regular file or a folder");
      const auto bytes = static_cast<std::uint64_t>(status.st_size);
      if (bytes > kMaxFileBytes) throw Error(shown(path) + " is larger than the limit of 1 TiB for one file");
      // Some FUSE file systems give different files one number. So a file without hard links goes by its real path.
      const fs::path real = status.st_nlink > 1 ? fs::path()
                            : is_symbolic       ? fs::canonical(path)
                                                : real_folder / path.filename();
      names_[{{status.st_dev, status.st_ino}, real}].push_back({is_symbolic, entries.size()});
      entries.push_back({name, Storage::copied, (status.st_mode & S_IXUSR) != 0, bytes});
    }
    if (failure) throw_system_error("list", folder, failure.value());
    ancestors_.pop_back();
  }

  fs::path root_;
  fs::path real_root_;
  Reach reach_;
  Listing listing_;
  std::vector<FileId> ancestors_;
  std::set<FileId> secrets_;  ///< Those that have hard links.
  std::map<std::pair<FileId, std::string>, std::vector<Name>> names_;
};

}  // namespace

bool has_manifest(const fs::path& folder) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(folder / kManifestName, ignored));
}

bool is_tools_own(std::string_view path) {
  constexpr auto kNames =
      std::to_array<std::string_view>({".git", ".hg", ".svn", ".cache", ".ipynb_checkpoints", "__pycache__"});
  const fs::path parts(path);
  return std::ranges::any_of(parts, [&](const fs::path& part) {
    return std::ranges::count(kNames, part.native()) > 0 || part.native().starts_with(kOwnPrefix);
  });
}

Listing list_folder(const fs::path& folder, Reach reach) { return Walker(folder, reach).walk(); }

Entries list_weights(const fs::path& folder) {
  Entries entries;
  std::set<fs::path> entered = {fs::canonical(folder)};
  std::vector<std::string> waiting = {""};
  std::size_t seen = 0;
  // Breadth first, so that a folder with several names is listed under its shortest.
  for (std::size_t next = 0; next < waiting.size(); ++next) {
    const std::string prefix = waiting[next];
    finish_journal_in(folder / prefix);
    std::error_code ignored;
    for (fs::directory_iterator child(folder / prefix, ignored); child != fs::directory_iterator();
         child.increment(ignored)) {
      if (++seen > kMaxFiles) throw Error(fmt::format("{} is past the limit of {} files", shown(folder), kMaxFiles));
      const std::string name = child->path().filename();
      if (is_tools_own(name)) continue;
      if (child->is_directory(ignored)) {
        if (entered.insert(fs::canonical(child->path(), ignored)).second) waiting.push_back(prefix + name + '/');
      } else if (is_named_as_weights(name) || is_named_shard_index(name)) {
        entries.push_back({prefix + name});
      }
    }
  }
  std::ranges::sort(entries, {}, &Entry::path);
  return entries;
}

}  // namespace welter::storage
