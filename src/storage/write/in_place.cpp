#include "storage/write/in_place.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include "base/text.hpp"
#include "base/writers.hpp"
#include "storage/read/file_names.hpp"
#include "storage/read/journal.hpp"

namespace welter::storage {
namespace {

/// An interrupted save is finished before the lock is taken, since that clears the folder where its files wait.
std::optional<BundlePart> settled_part_of_bundle(const fs::path& path) {
  finish_journals_around(path);
  return part_of_bundle(path);
}

}  // namespace

void end_changes(const fs::path& root) {
  // Earlier releases made it a folder.
  std::error_code ignored;
  fs::remove_all(root / kInPlaceName, ignored);
}

InPlace::InPlace(const fs::path& path) : InPlace(path, settled_part_of_bundle(path)) {}

InPlace::InPlace(fs::path path, const std::optional<BundlePart>& part)
    : path_(std::move(path)),
      root_(part               ? part->root
            : is_folder(path_) ? path_
                               : fs::path()),
      part_(part ? part->path : ""),
      prefix_(part && is_folder(path_) ? part_ + '/' : part_.substr(0, part_.rfind('/') + 1)),
      time_(root_.empty() ? folder_of(path_) : root_),
      folder_(root_.empty() ? partial_folder_of(path_) : work_folder_of(root_), path_),
      was_stopped_(!root_.empty() && is_present(root_ / kInPlaceName)) {}

void InPlace::begin() {
  if (root_.empty() || is_present(root_ / kInPlaceName)) return;
  create_file(root_ / kInPlaceName, root_, {.mode = 0600}, [](const Sink& /*sink*/) {});
  sync_folder(root_);
}

void InPlace::finish() {
  if (!root_.empty()) end_changes(root_);
}

bool InPlace::covers(const std::string& listed) const {
  return part_.empty() || listed == part_ || listed.starts_with(part_ + '/');
}

Manifest InPlace::manifest() const {
  return !root_.empty() && has_manifest(root_) ? current_manifest(root_) : Manifest();
}

void InPlace::refuse_links_outside(const Listing& listing) const {
  if (!listing.outside_links.empty()) {
    throw Error(fmt::format("{} cannot be changed in place, since {} is a link to a file elsewhere", shown(path_),
                            printable(listing.outside_links[0])));
  }
  for (const Entry& entry : manifest().entries) {
    if (entry.storage != Storage::linked || covers(entry.path) == covers(entry.target) ||
        !is_present(root_ / entry.path))
      continue;
    throw Error(
        fmt::format("{} cannot be changed in place on its own, since {} is a link to {}: name the whole bundle, {}",
                    shown(path_), printable(entry.path), printable(entry.target), shown(root_)));
  }
}

fs::path InPlace::cleared_next() const {
  fs::path next = folder_.path() / "next";
  remove_file(next);
  return next;
}

fs::path InPlace::write_next(const fs::path& path, const Fill& fill) {
  fs::path next = cleared_next();
  create_file(next, path, Permissions::for_replacing(path), fill);
  posix_fadvise(Descriptor(next, O_RDONLY, "open").get(), 0, 0, POSIX_FADV_DONTNEED);
  return next;
}

void InPlace::replace(const InputFile& old, const std::vector<fs::path>& other_names) {
  begin();
  if (Writers().have_open(old)) throw Changed(old.name() + " is open for writing");
  old.require_in_place();
  const KeptFolderTime time(folder_of(old.path()));
  replace_file(folder_.path() / "next", old.path());
  for (const fs::path& other : other_names) {
    if (is_present(other) && InputFile(other).id() == old.id() && !link(other, old.path(), false))
      throw_system_error("link", other);
  }
}

bool InPlace::link(const fs::path& path, const fs::path& target, bool is_symbolic) {
  const fs::path next = cleared_next();
  if (!create_link(next, is_symbolic ? target.lexically_relative(path.parent_path()) : target, is_symbolic))
    return false;
  const KeptFolderTime time(folder_of(path));
  replace_file(next, path);
  return true;
}

std::uint64_t InPlace::replace_manifest(ManifestEdit& edit, Work& work) {
  const fs::path next = cleared_next();
  const std::uint64_t bytes = edit.write(next, work);
  begin();
  replace_file(next, edit.path());
  return bytes;
}

std::map<std::string, std::vector<fs::path>> hard_links_in(const fs::path& folder, const Entries& entries) {
  std::map<std::string, std::vector<fs::path>> links;
  for (const Entry& entry : entries) {
    if (entry.link == Link::hard && !is_named_config(entry.path)) links[entry.target].push_back(folder / entry.path);
  }
  return links;
}

}  // namespace welter::storage
