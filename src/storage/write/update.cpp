// `update`: a new manifest for a bundle whose side files have changed.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "base/text.hpp"
#include "storage/format/limits.hpp"
#include "storage/read/file_names.hpp"
#include "storage/read/journal.hpp"
#include "storage/read/stored_bundle.hpp"
#include "storage/write/in_place.hpp"

namespace welter {
namespace storage {
namespace {

class Updater {
 public:
  Updater(const fs::path& folder, const CallOptions& call)
      : folder_(folder), stored_(folder, {}), work_(call, total_original_bytes(stored_.entries())) {}

  Report run() {
    InPlace place(folder_);
    listing_ = list_folder(folder_, Reach::own_files);
    keep_weights();
    add_side_files();
    for (const Entry& old : stored_.entries()) keep_link(old);
    list_changes();

    for (const auto& [path, config] : marked_) {
      const std::string& text = config.text;
      place.write_next(folder_ / path, [&](const Sink& sink) { sink(0, bytes_of(text)); });
      place.replace(config.old, {});
    }
    if (!changes_.empty() || std::ranges::any_of(stored_.entries(), &Entry::lacks_checksum) || place.was_stopped()) {
      Manifest manifest = {{}, stored_.manifest().base_sha256};
      for (const auto& [path, entry] : entries_) manifest.entries.push_back(entry);
      ManifestEdit edit(folder_, manifest);
      place.replace_manifest(edit, work_);
    }
    place.finish();
    Report report = StoredBundle(folder_, {}).report(work_);
    report.changes = std::move(changes_);
    report.left_out = std::move(left_out_);
    return report;
  }

 private:
  struct MarkedConfig {
    InputFile old;
    std::string text;
  };

  [[nodiscard]] bool is_weights(const Entry& entry) const {
    return entry.storage != Storage::folder && !is_tools_own(entry.path) &&
           (stored_.stored_form(entry).is_packed() || is_named_as_weights(entry.path) ||
            linked_as_weights_.contains(entry.path));
  }

  /// Whether the entry's whole folder was deleted, as an old checkpoint's is, or has become a bundle of its own.
  [[nodiscard]] bool has_lost_its_folder(const Entry& entry) const {
    for (fs::path above = fs::path(entry.path).parent_path(); !above.empty(); above = above.parent_path()) {
      if (!is_present(folder_ / above) || has_manifest(folder_ / above)) return true;
    }
    return false;
  }

  void keep_weights() {
    for (const Entry& old : stored_.entries()) {
      if (old.storage == Storage::linked && is_named_as_weights(old.path)) linked_as_weights_.insert(old.target);
    }
    ManifestEdit remaining(folder_, stored_.manifest());
    remaining.remove_if([&](const Entry& old) { return has_lost_its_folder(old); });
    const StoredBundle kept(folder_, {remaining.entries()}, {});
    for (const Entry& old : kept.entries()) {
      if (!is_weights(*find_entry(stored_.entries(), old.path))) continue;
      if (const auto failure = failure_of([&] { kept.check_stored_bytes(old, work_); }))
        throw Error("weights cannot be updated, and " + *failure);
      entries_[old.path] = old;
      if (kept.stored_form(old).storage == Storage::tensors)
        folders_with_tensors_.insert(fs::path(old.path).parent_path());
    }
  }

  void add_side_files() {
    // A new folder with weights in it, such as a checkpoint, is another model.
    std::set<fs::path> other_models;
    for (const Entry& found : listing_.entries) {
      if (found.storage == Storage::folder || !is_named_as_weights(found.path)) continue;
      fs::path outermost;
      for (fs::path above = fs::path(found.path).parent_path(); !above.empty(); above = above.parent_path()) {
        if (find_entry(stored_.entries(), above.native()) == nullptr) outermost = above;
      }
      if (!outermost.empty() && other_models.insert(outermost).second) leave_out(outermost, kNewWeights);
    }
    for (const Entry& found : listing_.entries) {
      bool is_of_other_model = false;
      for (fs::path above = found.path; !above.empty(); above = above.parent_path())
        is_of_other_model = is_of_other_model || other_models.contains(above);
      if (found.path != kManifestName && !entries_.contains(found.path) && !is_of_other_model) add(found);
    }
    // What would be left out of a new bundle stays in one that has it already.
    for (const Entry& old : stored_.entries()) {
      if (entries_.contains(old.path) || is_tools_own(old.path) || has_lost_its_folder(old)) continue;
      const fs::path path = folder_ / old.path;
      if (old.storage == Storage::folder ? fs::is_directory(path) && !has_manifest(path) : fs::is_regular_file(path))
        add({old.path, old.storage == Storage::folder ? Storage::folder : Storage::copied, old.is_executable});
    }
    for (const LeftOut& other : listing_.left_out) {
      if (!entries_.contains(other.path) && !is_tools_own(other.path)) leave_out(other.path, other.reason);
    }
  }

  void leave_out(const std::string& path, std::string_view reason) {
    left_out_.push_back(path);
    work_.warn(fmt::format("{} {}, and is left out of the bundle", shown(folder_ / path), reason));
  }

  void add(const Entry& found) {
    if (found.storage == Storage::folder) {
      entries_[found.path] = found;
      return;
    }
    const InputFile file(folder_ / found.path);
    if (is_named_safetensors(found.path)) {
      throw Error(
          fmt::format("weights cannot be updated, and {} is new: move it out, or add it with `welter pack "
                      "--in-place`",
                      file.name()));
    }
    if (is_named_as_weights(found.path) || looks_packed(file)) return leave_out(found.path, kNewWeights);
    Entry entry = described(file, found);
    const Entry* old = find_entry(stored_.entries(), found.path);
    if (old != nullptr && old->storage != Storage::folder && old->stored_bytes == entry.stored_bytes &&
        old->checksum == entry.checksum) {
      entry.storage = old->storage;
      entry.original_bytes = old->original_bytes;
      entry.insertions = old->insertions;
    } else if (entry.storage == Storage::copied && is_named_config(found.path) && file.size() <= kMaxConfigBytes / 2 &&
               folders_with_tensors_.contains(fs::path(found.path).parent_path())) {
      // It was replaced by one that knows nothing of Welter.
      if (auto edited = mark_config(file.read_all())) {
        entry = described(MemorySource(bytes_of(edited->text), file.name()), found);
        marked_.emplace(found.path, MarkedConfig{file, std::move(edited->text)});
      }
    }
    entries_[found.path] = entry;
  }

  Entry described(const Source& source, Entry entry) {
    describe_side_file(source, true, entry);
    entry.checksum = copy_file(source, discard, work_);
    entry.lacks_checksum = false;
    entry.link = Link::none;
    return entry;
  }

  /// A link stays one while it has its target's bytes, or if a copy of the bundle has left it out.
  void keep_link(const Entry& old) {
    const auto target = entries_.find(old.target);
    if (old.link == Link::none || is_weights(old) || target == entries_.end() ||
        target->second.storage == Storage::folder)
      return;
    const auto now = entries_.find(old.path);
    if (old.storage == Storage::linked) {
      const bool has_folder =
          !fs::path(old.path).has_parent_path() || entries_.contains(fs::path(old.path).parent_path());
      if (now == entries_.end() ? has_folder : now->second.checksum == target->second.checksum)
        entries_[old.path] = old;
    } else if (now != entries_.end() && now->second.checksum == old.checksum &&
               target->second.checksum == find_entry(stored_.entries(), old.target)->checksum) {
      now->second = old;
    }
  }

  void list_changes() {
    for (const auto& [path, entry] : entries_) {
      const Entry* old = find_entry(stored_.entries(), path);
      if (old == nullptr) {
        changes_.push_back("added " + path);
      } else if (old->storage != entry.storage || old->checksum != entry.checksum ||
                 old->is_executable != entry.is_executable) {
        changes_.push_back("edited " + path);
      }
    }
    for (const Entry& old : stored_.entries()) {
      if (!entries_.contains(old.path)) changes_.push_back("removed " + old.path);
    }
  }

  static constexpr std::string_view kNewWeights = "has new weights, which only `welter pack --in-place` adds";

  fs::path folder_;
  StoredBundle stored_;
  Work work_;
  Listing listing_;
  std::map<std::string, Entry> entries_;
  std::set<std::string> linked_as_weights_;
  std::set<fs::path> folders_with_tensors_;
  std::map<std::string, MarkedConfig> marked_;  ///< The configs that had lost their mark, with their new text.
  std::vector<std::string> changes_;
  std::vector<std::string> left_out_;
};

}  // namespace
}  // namespace storage

Report update(const std::filesystem::path& bundle, const CallOptions& call) {
  storage::finish_journals_around(bundle);
  if (!is_folder(bundle)) throw Error(shown(bundle) + " is one file, and only a bundle's folder has side files");
  if (const auto part = storage::part_of_bundle(bundle))
    throw Error(fmt::format("{} is part of the bundle {}: update that", shown(bundle), shown(part->root)));
  storage::refuse_partly_packed(bundle);
  if (!storage::has_manifest(bundle))
    throw Error(fmt::format("{} is not a bundle: its {} is missing", shown(bundle), storage::kManifestName));
  return storage::Updater(bundle, call).run();
}

}  // namespace welter
