#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <list>

#include "base/text.hpp"
#include "storage/read/file_names.hpp"
#include "storage/read/journal.hpp"
#include "storage/read/recognise.hpp"
#include "storage/write/in_place.hpp"
#include "storage/write/packer.hpp"
#include "storage/write/save.hpp"

namespace welter {
namespace storage {
namespace {

class Saver {
 public:
  Saver(fs::path staged, const fs::path& folder, const CallOptions& call, const SaveOptions& options)
      : staged_(std::move(staged)), folder_(resolved(folder)), call_(call), options_(options), work_(call) {
    if (!options.pack && !options.bases.empty()) throw Error("only a bundle can have a base");
    for (const fs::directory_entry& file : fs::recursive_directory_iterator(staged_)) {
      if (!file.is_directory()) written_.insert(file.path().lexically_relative(staged_));
    }
    for (const std::string& name : options.removed) {
      if (!stays_inside(name)) throw Error(in_quotes(name) + " is not a path inside " + shown(folder));
      if (!written_.contains(name)) removed_.insert(name);
    }
    for (const auto& names : {written_, removed_}) {
      for (const std::string& name : names) {
        if (fs::is_directory(folder_ / name)) throw_system_error("replace", folder_ / name, EISDIR);
        touched_.insert(folder_ / name);
      }
    }
  }

  Report run() {
    for (const fs::path& path : touched_) finish_journals_around(path);
    finish_journals_around(folder_);
    work_folder_for(folder_);
    open_manifests();
    Report report = options_.pack ? pack_files() : take_files();
    for (ManifestEdit& edit : edits_) {
      if (!edit.is_needed()) continue;
      const fs::path next = next_for(edit.path());
      const std::uint64_t bytes = edit.write(next, work_);
      if (edit.root() == folder_) report.stored_bytes += bytes;
      manifests_[edit.path()] = next;
    }
    commit();
    return report;
  }

 private:
  /// New files wait in a locked folder on the volume where they belong, which the next save clears after a kill.
  const fs::path& work_folder_for(const fs::path& folder) {
    return work_folders_.try_emplace(folder, work_folder_of(folder), folder).first->second.path();
  }

  fs::path next_for(const fs::path& path) {
    fs::path folder = path.parent_path();
    while (!is_present(folder)) folder = folder.parent_path();
    return work_folder_for(folder) / std::to_string(next_number_++);
  }

  /// A new file takes the permissions of the one that it replaces, or of old weights of its kind under another name.
  [[nodiscard]] Permissions permissions_for(const std::string& name) const {
    if (is_present(folder_ / name)) return Permissions::for_replacing(folder_ / name);
    for (const std::string& old : removed_) {
      if (is_named_as_weights(old) == is_named_as_weights(name) && is_present(folder_ / old) &&
          fs::path(old).parent_path() == fs::path(name).parent_path()) {
        return Permissions::for_replacing(folder_ / old);
      }
    }
    return Permissions::for_copy_of(staged_ / name);
  }

  /// Takes the replaced files out of every manifest that lists one, and chooses the manifest for the new files.
  void open_manifests() {
    std::set<fs::path> roots;
    for (const fs::path& path : touched_) {
      for (fs::path root = path.parent_path(); root.has_relative_path(); root = root.parent_path()) roots.insert(root);
    }
    // From the innermost outwards.
    for (auto root = roots.rbegin(); root != roots.rend(); ++root) {
      if (!has_manifest(*root)) continue;
      Manifest manifest;
      failure_of([&] { manifest = current_manifest(*root); });
      const bool is_above = !is_inside(*root, folder_);
      const auto is_touched = [&](const Entry& entry) { return touched_.contains(*root / entry.path); };
      if (*root != folder_ && std::ranges::none_of(manifest.entries, is_touched)) continue;

      ManifestEdit& edit = edits_.emplace_back(*root, manifest);
      edit.remove_if([&](const Entry& entry) {
        // Beside the new files, the entries of files that are gone, or were saved over, go too.
        const fs::path path = *root / entry.path;
        const bool is_beside = roots.contains(path.parent_path()) && is_inside(path.parent_path(), folder_);
        const bool is_stale = entry.is_packed() ? !is_packed_file(path) : entry.has_own_bytes() && !is_present(path);
        return is_touched(entry) || (is_beside && is_stale);
      });
      free_dependants(StoredBundle(*root, manifest, {}), edit);
      if (owner_ == nullptr && (is_above || *root == folder_)) owner_ = &edit;
    }
    if (owner_ == nullptr && options_.pack) owner_ = &edits_.emplace_back(folder_, Manifest());
    if (owner_ != nullptr && owner_->root() != folder_)
      prefix_ = folder_.lexically_relative(owner_->root()).native() + '/';
  }

  /// Files that share tensors with a replaced file, at once or through others, are packed again to stand alone.
  void free_dependants(const StoredBundle& stored, ManifestEdit& edit) {
    std::multimap<fs::path, const Entry*> users;
    for (const Entry& entry : stored.entries()) {
      const fs::path path = stored.path_of(entry);
      const bool is_link = entry.storage == Storage::linked && (fs::is_symlink(path) || !is_present(path));
      if (!stored.stored_form(entry).is_packed() || touched_.contains(path) || is_link) continue;
      // A file that cannot be read has nothing to lose.
      failure_of([&] {
        const TensorFile file = stored.open_packed(entry);
        std::set<fs::path> needed;
        for (const Segment& segment : file.index.value().segments) {
          if (segment.kind == Segment::Kind::shared) needed.insert(file.root / segment.place.path);
        }
        if (!std::ranges::all_of(needed, [](const fs::path& other) { return is_packed_file(other); })) return;
        for (const fs::path& other : needed) users.emplace(other, &entry);
      });
    }
    std::vector<fs::path> changed(touched_.begin(), touched_.end());
    for (std::size_t at = 0; at < changed.size(); ++at) {
      for (auto [user, end] = users.equal_range(changed[at]); user != end; ++user) {
        const fs::path path = stored.path_of(*user->second);
        if (freed_.contains(path)) continue;
        const fs::path next = freed_[path] = next_for(path);
        Packer packer({path, path, {}}, {.threads = call_.threads});
        Entry entry = packer.entries()[0];
        packer.add(entry, [&](const Fill& fill) { create_file(next, path, Permissions::for_replacing(path), fill); });
        entry.path = user->second->path;
        entry.is_executable = user->second->is_executable;
        edit.add(std::move(entry), next);
        changed.push_back(path);
      }
    }
  }

  void list(Entry entry, const fs::path& next) {
    entry.path.insert(0, prefix_);
    if (owner_ != nullptr) owner_->add(std::move(entry), next);
  }

  Report pack_files() {
    Packer packer(
        {staged_, folder_, {.bases = options_.bases}, Packer::Mode::save, prefix_, {touched_.begin(), touched_.end()}},
        call_);
    for (Entry* entry : packer.files()) {
      const fs::path path = folder_ / entry->path;
      const fs::path next = files_[path] = next_for(path);
      packer.add(*entry, [&](const Fill& fill) { create_file(next, path, permissions_for(entry->path), fill); });
      list(*entry, next);
      remove_file(staged_ / entry->path);  // The volume may need the room for the next file.
    }
    packer.finish();
    for (const std::string& name : written_) {
      if (!files_.contains(folder_ / name)) take_file(name);
    }
    return packer.report(0);
  }

  Report take_files() {
    Entries entries;
    for (const std::string& name : written_) {
      const fs::path next = take_file(name);
      Entry& entry = entries.emplace_back(Entry{name});
      describe_side_file(InputFile(next), false, entry);
      list(entry, next);
    }
    return report_of(entries, 0, {}, work_);
  }

  fs::path take_file(const std::string& name) {
    const fs::path path = folder_ / name;
    fs::path next = files_[path] = next_for(path);
    const Permissions permissions = permissions_for(name);
    if (std::rename((staged_ / name).c_str(), next.c_str()) == 0) {
      const Descriptor file(next, O_RDONLY, "open");
      permissions.apply(file.get());
      sync_file(file, path);
    } else {
      Work aside = work_.aside();
      create_file(next, path, permissions,
                  [&](const Sink& sink) { copy_file(InputFile(staged_ / name), sink, aside); });
    }
    return next;
  }

  /// The order suits a program that does not know the journal, and reads while the steps are taken: files under new
  /// names come before the index that names them, and old ones go after it.
  [[nodiscard]] std::vector<JournalStep> steps() const {
    std::vector<JournalStep> steps;
    for (const auto& [path, next] : files_) steps.push_back({path, next});
    std::ranges::stable_sort(steps, {}, [](const JournalStep& step) {
      return is_named_shard_index(step.path) || is_named_config(step.path) ? 2 : is_present(step.path) ? 1 : 0;
    });
    for (const auto& [path, next] : freed_) steps.push_back({path, next});
    for (const std::string& name : removed_) steps.push_back({folder_ / name});
    for (const ManifestEdit& edit : edits_) {
      const auto next = manifests_.find(edit.path());
      steps.push_back({edit.path(), next != manifests_.end() ? next->second : fs::path()});
    }
    return steps;
  }

  void commit() {
    fs::path outermost = folder_;
    for (const ManifestEdit& edit : edits_) {
      if (edit.root().native().size() < outermost.native().size()) outermost = edit.root();
    }
    const fs::path scratch = work_folder_for(outermost) / "journal";
    for (const auto& [path, next] : files_) {
      std::error_code failure;
      fs::create_directories(path.parent_path(), failure);
      if (failure) throw_system_error("create the folder", path.parent_path(), failure.value());
    }
    const auto keep_new_files = [&](bool is_kept) {
      for (auto& [folder, work_folder] : work_folders_) work_folder.keep(is_kept);
    };
    for (const auto& [folder, work_folder] : work_folders_) sync_folder(work_folder.path());
    run_journal(outermost, scratch, steps(), [&] { keep_new_files(true); });
    keep_new_files(false);
    for (const ManifestEdit& edit : edits_) end_changes(edit.root());
  }

  fs::path staged_;
  fs::path folder_;
  const CallOptions& call_;
  const SaveOptions& options_;
  Work work_;
  std::set<std::string> written_, removed_;  ///< Relative to the folder.
  std::set<fs::path> touched_;               ///< The paths of both.

  std::map<fs::path, WorkFolder> work_folders_;
  int next_number_ = 0;
  std::list<ManifestEdit> edits_;
  ManifestEdit* owner_ = nullptr;  ///< Lists the new files, under `prefix_`.
  std::string prefix_;
  /// For each path that gets a new file, where that waits.
  std::map<fs::path, fs::path> files_, freed_, manifests_;
};

}  // namespace
}  // namespace storage

Report save_files(const std::filesystem::path& staged, const std::filesystem::path& folder, const CallOptions& call,
                  const SaveOptions& options) {
  for (const std::filesystem::path& path : {staged, folder}) {
    if (!is_folder(path)) throw_system_error("save to", path, ENOTDIR);
  }
  return storage::Saver(staged, folder, call, options).run();
}

}  // namespace welter
