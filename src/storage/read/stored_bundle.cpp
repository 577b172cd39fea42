#include "storage/read/stored_bundle.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.hpp"
#include "storage/format/limits.hpp"
#include "storage/read/file_names.hpp"
#include "storage/read/journal.hpp"
#include "storage/read/walk.hpp"

namespace welter::storage {
namespace {

/// What to do about a file that is not as it was packed.
std::string_view advice_for(const Entry& entry) {
  return entry.is_packed() || is_named_as_weights(entry.path)
             ? "; `welter unpack --salvage` restores the rest"
             : "; `welter update` accepts the change; `welter unpack --salvage` restores the rest";
}

std::uint64_t checksum_of(std::string_view text, Work& work) {
  Work aside = work.aside();
  return copy_file(MemorySource(bytes_of(text), ""), discard, aside);
}

/// The text as it was packed, if only its line endings have changed, as Git changes them.
std::optional<std::string> undo_line_endings(std::string_view text, const Entry& entry, Work& work) {
  const std::string_view ending = entry.stored_bytes < text.size() ? "\n" : "\r\n";
  std::string packed;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '\n') {
      packed += ending;
    } else if (!text.substr(at).starts_with("\r\n")) {
      packed += text[at];
    }
  }
  if (packed.size() != entry.stored_bytes || checksum_of(packed, work) != entry.checksum) return std::nullopt;
  return packed;
}

}  // namespace

StoredBundle::StoredBundle(fs::path path, Manifest manifest, const Bases& bases)
    : path_(std::move(path)),
      is_single_file_(!is_folder(path_)),
      manifest_(std::move(manifest)),
      finder_(std::make_unique<BaseFinder>(bases)) {}

StoredBundle::StoredBundle(fs::path path, const Bases& bases) : StoredBundle(std::move(path), {}, bases) {
  finish_journals_around(path_);
  if (is_single_file_) {
    const InputFile file(path_);
    if (!looks_packed(file)) throw Error(file.name() + " is not a packed file, or is damaged at both ends");
    manifest_.entries = {{path_.filename()}};
    manifest_.entries[0].describe(naming_damage(file.name(), [&] { return read_index(file); }));
  } else if (has_manifest(path_)) {
    manifest_ = current_manifest(path_);
    manifest_bytes_ = fs::file_size(path_ / kManifestName);
  } else if (const auto part = part_of_bundle(path_)) {
    take_part(*part);
  } else {
    take_loose_files();
  }
}

void StoredBundle::take_part(const BundlePart& part) {
  const Manifest whole = current_manifest(part.root);
  const std::string prefix = part.path + '/';
  for (Entry entry : whole.entries) {
    if (!entry.path.starts_with(prefix)) continue;
    const std::string path = entry.path.substr(prefix.size());
    if (entry.target.starts_with(prefix)) {
      entry.target.erase(0, prefix.size());
    } else if (entry.storage == Storage::linked) {
      outside_targets_[path] = part.root / entry.target;
      entry = *find_entry(whole.entries, entry.target);
    } else {
      entry.link = Link::none;
    }
    entry.path = path;
    manifest_.entries.push_back(std::move(entry));
  }
}

void StoredBundle::take_loose_files() {
  manifest_ = manifest_from_files(path_);
  if (std::ranges::none_of(entries(), &Entry::is_packed))
    throw Error(fmt::format("{} is not a bundle: its {} is missing", shown(path_), kManifestName));
  for (const Entry& entry : entries()) {
    if (entry.is_packed()) refuse_lost_manifest(path_, entry.path, open_packed(entry).index.value());
  }
}

fs::path StoredBundle::path_of(const Entry& entry) const { return is_single_file_ ? path_ : path_ / entry.path; }

fs::path StoredBundle::origin_of(const Entry& entry) const {
  if (const auto outside = outside_targets_.find(entry.path); outside != outside_targets_.end()) return outside->second;
  return entry.storage == Storage::linked ? path_ / entry.target : path_of(entry);
}

Entry StoredBundle::stored_form(const Entry& entry) const {
  if (entry.storage != Storage::linked) return entry;
  Entry form = *find_entry(entries(), entry.target);
  if (!is_present(path_of(entry))) return form;
  form.path = entry.path;
  // A change in place reaches the names of one file one after the other.
  if (is_present(path_ / kInPlaceName)) catch_up(path_of(entry), form);
  return form;
}

InputFile StoredBundle::open(const Entry& form) const {
  if (!is_present(path_of(form))) {
    const bool has_folder = is_present(path_of(form).parent_path());
    throw Error(fmt::format("{} is incomplete: {} is missing{}", shown(path_), printable(form.path),
                            has_folder ? advice_for(form) : "; `welter update` accepts that its folder was deleted"));
  }
  InputFile file(path_of(form));
  if (file.size() != form.stored_bytes) {
    throw Error(fmt::format("{} is damaged or was edited: it has {} bytes, and had {} when it was packed{}",
                            file.name(), file.size(), form.stored_bytes, advice_for(form)));
  }
  return file;
}

TensorFile StoredBundle::open_packed(const Entry& entry) const {
  const Entry form = stored_form(entry);
  InputFile file = open(form);
  Index index = naming_damage(file.name(), [&] { return read_entry_index(file, form); });
  return TensorFile::of_index(entry.path, std::move(file), std::move(index), origin_of(entry));
}

const TensorFile& StoredBundle::ready(const Entry& entry) const {
  auto known = ready_.find(entry.path);
  if (known == ready_.end()) known = ready_.emplace(entry.path, open_packed(entry)).first;
  finder_->open_for(known->second);
  return known->second;
}

void StoredBundle::require_restorable(const Entry& entry, Work& work) const {
  if (entry.storage == Storage::folder) return;
  const Entry form = stored_form(entry);
  if (form.is_packed()) {
    static_cast<void>(ready(entry));
  } else if (form.stored_bytes <= kMaxConfigBytes) {
    Work aside = work.aside();
    restore_side_file(form, discard, aside);
  } else {
    static_cast<void>(open(form));
  }
}

void StoredBundle::require_base_hash(const Entry& entry, Work& work) const {
  if (entry.is_packed()) ready(entry).require_base_hash(work);
}

void StoredBundle::restore_side_file(const Entry& form, const Sink& sink, Work& work) const {
  const auto require_checksum = [&](std::uint64_t checksum) {
    if (form.lacks_checksum || checksum == form.checksum) return;
    throw Error(
        fmt::format("{} is damaged or was edited: it fails its checksum{}", shown(path_of(form)), advice_for(form)));
  };
  if (form.stored_bytes > kMaxConfigBytes) return require_checksum(copy_file(open(form), sink, work));
  std::optional<std::string> text;
  if (is_present(path_of(form))) {
    const InputFile file(path_of(form));
    if (file.size() != form.stored_bytes && file.size() <= 2 * form.stored_bytes) {
      text = undo_line_endings(file.read_all(), form, work);
      if (text) work.warn(file.name() + " has other line endings than when it was packed; it is restored as it was");
    }
  }
  if (!text) {
    text = open(form).read_all();
    require_checksum(checksum_of(*text, work));
  }
  sink(0, bytes_of(naming_damage(shown(path_of(form)), [&] { return remove_insertions(*text, form.insertions); })));
  work.advance(form.original_bytes);
}

void StoredBundle::restore(const Entry& entry, const Sink& sink, Work& work) const {
  const Entry form = stored_form(entry);
  if (!form.is_packed()) return restore_side_file(form, sink, work);
  const TensorFile& file = ready(entry);
  naming_damage(file.file.name(), [&] { file.packed().restore(sink, work); });
}

void StoredBundle::check_stored_bytes(const Entry& entry, Work& work) const {
  const Entry form = stored_form(entry);
  std::error_code ignored;
  // A link that still leads to its target is checked with that.
  if (entry.storage == Storage::linked && fs::equivalent(path_of(form), path_ / entry.target, ignored)) return;
  if (!form.is_packed()) return restore_side_file(form, discard, work);
  const InputFile file = open(form);
  naming_damage(file.name(), [&] { PackedFile{file, read_entry_index(file, form)}.check_stored_bytes(work); });
}

bool StoredBundle::passes_over(const Entry& entry, Work& work) const {
  if (is_single_file_ || !is_tools_own(entry.path)) return false;
  Work aside = work.aside();
  if (!failure_of([&] { check_stored_bytes(entry, aside); })) return false;
  work.warn(shown(path_of(entry)) + " is gone or has changed; it is a tool's own, and is passed over");
  return true;
}

std::vector<std::string> StoredBundle::unlisted() const {
  std::vector<std::string> names;
  const auto look_in = [&](const std::string& prefix) {
    std::error_code failure;
    for (fs::directory_iterator child(path_ / prefix, failure); child != fs::directory_iterator();
         child.increment(failure)) {
      const std::string name = prefix + child->path().filename().native();
      if (name != kManifestName && !is_tools_own(name) && find_entry(entries(), name) == nullptr) names.push_back(name);
    }
  };
  if (!is_single_file_) look_in("");
  for (const Entry& entry : entries()) {
    if (entry.storage == Storage::folder) look_in(entry.path + '/');
  }
  std::ranges::sort(names);
  return names;
}

void StoredBundle::warn_of_unlisted(Work& work, const std::set<std::string>& taken) const {
  for (const std::string& name : unlisted()) {
    if (!taken.contains(name))
      work.warn(shown(path_ / name) +
                " is not part of the bundle, and is passed over; `welter update` adds side files");
  }
  if (!is_present(path_ / kInPlaceName) && std::ranges::none_of(entries(), &Entry::lacks_checksum)) return;
  work.warn(shown(path_) +
            " is partly packed, or was moved out of a bundle, so only its packed files can be checked; " +
            "`welter pack --in-place` makes it a whole bundle");
}

void StoredBundle::for_each_delta(const std::function<void(const Index&, const fs::path&)>& use) const {
  for (const Entry& entry : entries()) {
    Index index;
    if (entry.is_packed()) failure_of([&] { index = read_index_alone(InputFile(path_of(entry))); });
    if (index.base) use(index, origin_of(entry));
  }
}

std::vector<BasePlace> StoredBundle::base_places() const {
  std::vector<BasePlace> places;
  for_each_delta([&](const Index& index, const fs::path& origin) {
    for (BasePlace& place : places_of_base(index, origin)) {
      if (std::ranges::count(places, place.path, &BasePlace::path) == 0) places.push_back(std::move(place));
    }
  });
  return places;
}

Report StoredBundle::report(const Work& work) const {
  std::vector<Sha256> hashes;
  if (manifest_.base_sha256) hashes.push_back(*manifest_.base_sha256);
  for_each_delta([&](const Index& index, const fs::path& /*origin*/) {
    if (const auto& hash = index.base.value().sha256) hashes.push_back(*hash);
  });
  return report_of(entries(), manifest_bytes_, hashes, work);
}

std::optional<Manifests::Listed> Manifests::find(const fs::path& file) {
  const fs::path folder = folder_of(file);
  const std::optional<fs::path> root = enclosing_bundle(folder);
  if (!root) return std::nullopt;
  const StoredBundle& bundle = bundles_.try_emplace(*root, *root, Bases()).first->second;
  const Entry* entry = find_entry(bundle.entries(), (folder / file.filename()).lexically_relative(*root).native());
  return entry != nullptr && entry->storage != Storage::folder ? std::optional(Listed{&bundle, entry}) : std::nullopt;
}

}  // namespace welter::storage
