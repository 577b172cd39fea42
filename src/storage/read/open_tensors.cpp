#include "storage/read/open_tensors.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "storage/read/file_names.hpp"
#include "storage/read/journal.hpp"
#include "storage/read/recognise.hpp"
#include "storage/read/stored_bundle.hpp"
#include "storage/read/walk.hpp"

namespace welter::storage {
namespace {

class Opener {
 public:
  TensorFiles open(std::span<const fs::path> paths) && {
    std::ranges::for_each(paths, finish_journals_around);
    // Files that are not packed are held to a manifest only in the company of some that are.
    const bool is_any_packed = std::ranges::any_of(paths, is_packed_file);
    for (std::size_t index = 0; index < paths.size(); ++index) {
      const std::size_t earlier = opened_.files.size();
      if (!is_folder(paths[index])) {
        open_file(paths[index], paths[index].filename(), is_any_packed);
      } else {
        open_folder(paths[index]);
        if (opened_.files.size() == earlier)
          opened_.omissions.push_back(shown(paths[index]) + " has no safetensors weights");
      }
      for (TensorFile& file : std::span(opened_.files).subspan(earlier)) file.found_under = index;
    }
    return std::move(opened_);
  }

 private:
  void open_file(const fs::path& path, const std::string& name, bool asks_manifest) {
    const auto listed = asks_manifest ? manifests_.find(path) : std::nullopt;
    if (listed && listed->bundle->stored_form(*listed->entry).storage == Storage::tensors) {
      opened_.files.push_back(listed->bundle->open_packed(*listed->entry));
      opened_.files.back().path = name;
      return;
    }
    const TensorFile& file = opened_.files.emplace_back(TensorFile::open(path, name));
    if (file.index && file.index->is_opaque())
      throw Error(shown(path) + " has no tensors: it was not a readable safetensors file when it was packed");
  }

  void open_folder(const fs::path& folder) {
    if (has_manifest(folder) || part_of_bundle(folder)) {
      const StoredBundle stored(folder, {});
      if (describes_weights(stored)) return open_bundle(stored);
    }
    const Entries entries = list_weights(folder);
    for (const Entry& entry : entries) {
      if (!is_named_safetensors(entry.path)) continue;
      const fs::path path = folder / entry.path;
      open_file(path, entry.path, is_packed_file(path));
      if (const auto& index = opened_.files.back().index; index && !enclosing_bundle(folder_of(path)))
        refuse_lost_manifest(folder, entry.path, *index);
    }
    note_missing_shards(folder, entries);
  }

  /// False if the manifest is out of date, because a program that does not know bundles has saved a model over all the
  /// packed weights, or if it lists none. What is in the folder counts then.
  static bool describes_weights(const StoredBundle& stored) {
    bool lists_weights = false;
    for (const Entry& entry : stored.entries()) {
      const Entry form = stored.stored_form(entry);
      if (form.storage == Storage::tensors ? is_packed_file(stored.path_of(form)) : is_named_safetensors(entry.path))
        return true;
      lists_weights = lists_weights || form.storage == Storage::tensors;
    }
    return lists_weights && std::ranges::none_of(list_weights(stored.path()), is_named_safetensors, &Entry::path);
  }

  void open_bundle(const StoredBundle& stored) {
    for (const Entry& entry : stored.entries()) {
      if (entry.storage == Storage::folder || is_tools_own(entry.path)) continue;
      const Entry form = stored.stored_form(entry);
      if (form.storage == Storage::tensors) {
        opened_.files.push_back(stored.open_packed(entry));
      } else if (is_named_safetensors(entry.path)) {
        try {
          opened_.files.push_back(TensorFile::of_unpacked(entry.path, stored.open(form)));
        } catch (const NotSafetensors&) {
          opened_.omissions.push_back(shown(stored.path_of(entry)) +
                                      " was not a readable safetensors file when it was packed");
        }
      }
    }
    note_missing_shards(stored.path(), stored.entries());
  }

  void note_missing_shards(const fs::path& folder, const Entries& entries) {
    std::ranges::move(missing_shards(folder, entries, ".safetensors"), std::back_inserter(opened_.omissions));
  }

  Manifests manifests_;
  TensorFiles opened_;
};

}  // namespace

TensorFiles open_tensor_files(std::span<const fs::path> paths) { return Opener().open(paths); }

}  // namespace welter::storage
