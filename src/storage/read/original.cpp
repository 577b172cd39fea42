#include "storage/read/original.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.hpp"
#include "storage/format/limits.hpp"
#include "storage/read/file_names.hpp"
#include "storage/read/journal.hpp"
#include "storage/read/recognise.hpp"
#include "storage/read/unpacked_file.hpp"

namespace welter::storage {
namespace {

std::string folder_prefix(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

bool has_ordinary_weights(const fs::path& folder) {
  std::error_code ignored;
  for (fs::directory_iterator child(folder, ignored); child != fs::directory_iterator(); child.increment(ignored)) {
    if (is_named_safetensors(child->path()) && !is_packed_file(child->path())) return true;
  }
  return false;
}

}  // namespace

Original::Original(fs::path path, Reach reach) : path_(std::move(path)), is_folder_(welter::is_folder(path_)) {
  finish_journals_around(path_);
  Entries& entries = listing_.entries;
  std::vector<std::string> bundles;
  if (is_folder_) {
    listing_ = list_folder(path_, reach);
    const auto is_manifest = [](const Entry& entry) {
      return entry.storage != Storage::folder && fs::path(entry.path).filename() == kManifestName;
    };
    for (const Entry& entry : entries) {
      if (is_manifest(entry)) bundles.push_back(folder_prefix(entry.path));
    }
    std::erase_if(entries, is_manifest);
    if (part_of_bundle(path_)) bundles.emplace_back();
  } else {
    entries = {{path_.filename(), Storage::copied, false, InputFile(path_).size()}};
    if (fs::is_symlink(path_)) listing_.outside_links = {path_.filename()};
  }

  Manifests manifests;
  std::set<std::string> marked_folders;
  std::vector<const Entry*> unlisted;
  for (const Entry& entry : entries) {
    if (entry.storage == Storage::folder) continue;
    const bool is_packed = is_packed_file(path_of(entry.path));
    const auto listed = is_packed || !bundles.empty() ? manifests.find(path_of(entry.path)) : std::nullopt;
    if (is_packed) open_packed(entry, listed);
    if (const TensorFile* file = packed(entry.path)) {
      const Index& index = file->index.value();
      if (!index.is_opaque() && has_marked_config(path_, entry.path, index))
        marked_folders.insert(folder_prefix(entry.path));
    } else if (listed) {
      check_side_file(entry, *listed);
    } else {
      unlisted.push_back(&entry);
    }
  }
  for (const Entry* entry : unlisted) {
    if (marked_folders.contains(folder_prefix(entry->path))) unmark(*entry);
  }
  for (Entry& entry : entries) {
    if (packed(entry.path) != nullptr || is_marked(entry.path)) entry.original_bytes = open(entry.path)->size();
  }
  for (const std::string& prefix : bundles) check_for_missing_files(prefix);
  if (!is_folder_ || !bundles.empty()) return;
  const auto lost_manifest = failure_of([&] {
    for (const auto& [name, file] : packed_) refuse_lost_manifest(path_, name, file->index.value());
  });
  if (lost_manifest) warnings_.push_back(*lost_manifest + ", so other missing files may go unnoticed");
}

void Original::open_packed(const Entry& entry, const std::optional<Manifests::Listed>& listed) {
  const auto keep = [&](TensorFile file) {
    file.path = entry.path;
    packed_[entry.path] = std::make_shared<TensorFile>(std::move(file));
  };
  if (listed && listed->bundle->stored_form(*listed->entry).is_packed())
    return keep(listed->bundle->open_packed(*listed->entry));
  if (const auto failure = failure_of([&] { keep(TensorFile::open(path_of(entry.path), entry.path)); }))
    warnings_.push_back(*failure + "; it is taken as it is");
}

void Original::check_side_file(const Entry& entry, const Manifests::Listed& listed) {
  const Entry form = listed.bundle->stored_form(*listed.entry);
  const InputFile file(path_of(entry.path));
  if (form.storage == Storage::tensors && failure_of([&] { TensorFile::of_unpacked("", file); }))
    throw Error(file.name() + " is damaged: it is neither the packed file that it was, nor a safetensors file");

  bool is_same = !form.is_packed() && file.size() == form.stored_bytes;
  std::string text;
  if (!form.is_packed() && form.stored_bytes <= kMaxConfigBytes) {
    Work work({.threads = 1});
    const auto keep = [&](std::uint64_t /*offset*/, Bytes bytes) { text = text_of(bytes); };
    is_same = !failure_of([&] { listed.bundle->restore(*listed.entry, keep, work); });
  }
  if (!is_same) {
    warnings_.push_back(file.name() + " has changed since it was packed, and is taken as it is now");
    unmark(entry);
  } else if (form.storage == Storage::edited) {
    unmarked_[entry.path] = std::move(text);
  }
}

void Original::unmark(const Entry& entry) {
  if (!is_named_config(entry.path)) return;
  const InputFile file(path_of(entry.path));
  Entry found = entry;
  describe_side_file(file, true, found);
  if (found.storage == Storage::edited) unmarked_[entry.path] = remove_insertions(file.read_all(), found.insertions);
}

void Original::check_for_missing_files(const std::string& prefix) {
  const StoredBundle stored(path_ / prefix, {});
  Entries dropped_links;
  for (const Entry& entry : stored.entries()) {
    const fs::path path = stored.path_of(entry);
    // Nothing is said of the files of a folder that was deleted, is left out, or has become a bundle of its own.
    const std::string folder = fs::path(prefix + entry.path).parent_path();
    const bool is_in_bundle = folder_prefix(entry.path).empty() ||
                              (find_entry(listing_.entries, folder) != nullptr && !has_manifest(path_ / folder));
    if (!is_in_bundle || is_present(path) || is_tools_own(entry.path)) continue;
    const Entry* target =
        entry.storage == Storage::linked ? find_entry(listing_.entries, prefix + entry.target) : nullptr;
    if (target != nullptr) {
      Entry& link = dropped_links.emplace_back(*target);
      link.path = prefix + entry.path;
      link.link = entry.link;
      if (target->link == Link::none) link.target = target->path;
    } else if (entry.is_packed() && !has_ordinary_weights(path.parent_path())) {
      static_cast<void>(stored.open(entry));  // It throws, with the usual advice.
    } else {
      warnings_.push_back(shown(path) + " has been deleted since it was packed");
    }
  }
  for (Entry& link : dropped_links) {
    dropped_links_[link.path] = link.target;
    listing_.entries.push_back(std::move(link));
  }
  if (!dropped_links.empty()) std::ranges::sort(listing_.entries, {}, &Entry::path);
}

const std::string& Original::name_on_disk(const std::string& name) const {
  const auto link = dropped_links_.find(name);
  return link == dropped_links_.end() ? name : link->second;
}

const TensorFile* Original::packed(const std::string& name) const {
  const auto found = packed_.find(name_on_disk(name));
  return found == packed_.end() ? nullptr : found->second.get();
}

void Original::open_bases(BaseFinder& finder) {
  for (const auto& [name, file] : packed_) finder.open_for(*file);
}

void Original::open_bases(const Bases& bases) {
  BaseFinder finder(bases);
  open_bases(finder);
  finder.require_all_used();
}

std::shared_ptr<const Source> Original::open(const std::string& name) const {
  if (packed(name) != nullptr) return std::make_shared<UnpackedFile>(packed_.at(name_on_disk(name)));
  if (is_marked(name)) return std::make_shared<MemorySource>(bytes_of(unmarked_.at(name)), shown(path_of(name)));
  return std::make_shared<InputFile>(path_of(name));
}

}  // namespace welter::storage
