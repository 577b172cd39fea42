#include "bundle/stored_bundle.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "bundle/packed_file.hpp"
#include "bundle/text.hpp"
#include "bundle/walk.hpp"

namespace welter::bundle {

StoredBundle::StoredBundle(fs::path path) : path_(std::move(path)), is_single_file_(!is_folder(path_)) {
  if (is_single_file_) {
    const InputFile file(path_);
    if (!looks_packed(file)) throw Error(file.name() + " is not a packed file, or is damaged at both ends");
    entries_.push_back({path_.filename()});
    entries_[0].describe(naming_damage(file.name(), [&] { return read_index(file); }));
    return;
  }
  if (!is_bundle_folder(path_))
    throw Error(fmt::format("{} is not a bundle: its {} is missing", shown(path_), kManifestName));
  const InputFile manifest(path_ / kManifestName);
  entries_ = read_manifest(manifest);
  manifest_bytes_ = manifest.size();
}

InputFile StoredBundle::open(const Entry& entry) const {
  return is_single_file_ ? InputFile(path_) : open_entry(path_, entry);
}

void StoredBundle::restore(const Entry& entry, const Sink& sink, Work& work) const {
  const InputFile file = open(entry);
  naming_damage(file.name(), [&] {
    if (entry.is_packed()) return restore_file(file, read_entry_index(file, entry), sink, work);
    const auto copy = [&](const Source& source, const Sink& to) {
      codec::expect(copy_file(source, to, work) == entry.checksum,
                    "it fails its checksum; was it edited after packing?");
    };
    if (entry.storage == Storage::copied) return copy(file, sink);
    std::vector<std::byte> scratch;
    const Bytes edited = file.view(0, file.size(), scratch);
    copy(MemorySource(edited, file.name()), discard);
    sink(0, codec::bytes_of(remove_insertions(codec::text_of(edited), entry.insertions)));
  });
}

void StoredBundle::require_complete() const {
  for (const Entry& entry : entries_) {
    if (entry.storage != Storage::folder) static_cast<void>(open(entry));
  }
}

void StoredBundle::warn_of_strays(Work& work) const {
  if (is_single_file_) return;
  const auto warn_in = [&](const std::string& prefix) {
    std::error_code failure;
    for (fs::directory_iterator child(path_ / prefix, failure); child != fs::directory_iterator();
         child.increment(failure)) {
      const std::string name = prefix + child->path().filename().native();
      if (name != kManifestName && !std::ranges::binary_search(entries_, name, {}, &Entry::path)) {
        work.warn(shown(child->path()) + " is not part of the bundle, and is passed over");
      }
    }
  };
  warn_in("");
  for (const Entry& entry : entries_) {
    if (entry.storage == Storage::folder) warn_in(entry.path + '/');
  }
}

Report StoredBundle::report(const Work& work) const { return report_of(entries_, manifest_bytes_, work); }

}  // namespace welter::bundle
