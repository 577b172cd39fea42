// `unpack --in-place`. The weights come first, then the configs, and the manifest goes last.
#include <fmt/core.h>

#include <algorithm>

#include "base/text.hpp"
#include "storage/read/file_names.hpp"
#include "storage/read/original.hpp"
#include "storage/read/recognise.hpp"
#include "storage/write/in_place.hpp"

namespace welter {
namespace storage {
namespace {

class InPlaceUnpacker {
 public:
  InPlaceUnpacker(const fs::path& path, const CallOptions& call, const Bases& bases)
      : place_(path),
        original_(path, Reach::own_files),
        entries_(original_.listing().entries),
        hard_links_(hard_links_in(path, entries_)),
        work_(call, bytes_to_restore()) {
    place_.refuse_links_outside(original_.listing());
    const bool has_packed = std::ranges::any_of(entries_, [&](const Entry& entry) { return is_restored(entry); });
    if (!has_packed && !place_.was_stopped() && !has_manifest(path) && !part_of_bundle(path))
      throw Error(shown(path) + " is not a bundle, and has no packed files");
    refuse_sharing_from_outside();
    original_.open_bases(bases);
    for (const std::string& warning : original_.warnings()) work_.warn(warning);
    for (const LeftOut& other : original_.listing().left_out) {
      if (has_manifest(path / other.path))
        work_.warn(fmt::format("{} {}, and stays packed", shown(path / other.path), other.reason));
    }
  }

  Report run() {
    const Manifest before = place_.manifest();
    for (const Entry* entry : packed_files_in_order()) restore(*entry);
    // A config that is a link comes first, while that still leads to the file that was read.
    for (const bool is_link : {true, false}) {
      for (const Entry& entry : entries_) {
        if (original_.is_marked(entry.path) && is_restored(entry) && (entry.link != Link::none) == is_link)
          restore(entry);
      }
    }
    for (const Entry& entry : before.entries) {
      if (entry.link != Link::none && place_.covers(entry.path) && place_.covers(entry.target)) restore_link(entry);
    }
    if (!place_.root().empty() && has_manifest(place_.root())) retire_manifest();
    work_.advance(0);
    place_.finish();
    return report_of(restored_, 0, {}, work_);
  }

 private:
  [[nodiscard]] bool is_restored(const Entry& entry) const {
    if (entry.link != Link::none && !is_named_config(entry.path)) return false;
    return original_.packed(entry.path) != nullptr || original_.is_marked(entry.path);
  }

  [[nodiscard]] std::uint64_t bytes_to_restore() const {
    std::uint64_t bytes = 0;
    for (const Entry& entry : entries_) bytes += is_restored(entry) ? entry.original_bytes : 0;
    return bytes;
  }

  /// The real paths of the files that hold tensors of this one.
  static std::set<fs::path> neighbours_of(const TensorFile& file) {
    std::set<std::string> names;
    for (const Segment& segment : file.index.value().segments) {
      if (segment.kind == Segment::Kind::shared) names.insert(segment.place.path);
    }
    std::set<fs::path> paths;
    for (const std::string& name : names) paths.insert(resolved(file.root / name));
    return paths;
  }

  void refuse_sharing_from_outside() const {
    for (const Entry& entry : place_.manifest().entries) {
      const fs::path path = place_.root() / entry.path;
      if (place_.covers(entry.path) || !entry.is_packed() || !is_packed_file(path)) continue;
      for (const fs::path& needed : neighbours_of(TensorFile::open(path, ""))) {
        if (!is_inside(needed, original_.path())) continue;
        throw Error(
            fmt::format("{} cannot be unpacked in place on its own, since {} shares its tensors: name the whole "
                        "bundle, {}",
                        shown(original_.path()), shown(path), shown(place_.root())));
      }
    }
  }

  /// A file that holds tensors of others comes after them, so that every file is readable at every moment.
  [[nodiscard]] std::vector<const Entry*> packed_files_in_order() const {
    std::map<fs::path, const Entry*> files;
    std::map<fs::path, std::size_t> users;
    for (const Entry& entry : entries_) {
      if (!is_restored(entry) || original_.packed(entry.path) == nullptr) continue;
      files[resolved(original_.path_of(entry.path))] = &entry;
      for (const fs::path& needed : neighbours_of(*original_.packed(entry.path))) ++users[needed];
    }
    std::vector<const Entry*> order;
    for (const auto& [path, entry] : files) {
      if (!users.contains(path)) order.push_back(entry);
    }
    for (std::size_t next = 0; next < order.size(); ++next) {
      for (const fs::path& needed : neighbours_of(*original_.packed(order[next]->path))) {
        if (--users[needed] == 0 && files.contains(needed)) order.push_back(files[needed]);
      }
    }
    if (order.size() < files.size()) throw Error(shown(original_.path()) + " has files that need each other");
    return order;
  }

  void restore(const Entry& entry) {
    const TensorFile* packed = original_.packed(entry.path);
    const InputFile old = packed != nullptr ? packed->file : InputFile(original_.path_of(entry.path));
    const auto fill = [&](const Sink& sink, Work& work) {
      if (packed != nullptr) return naming_damage(old.name(), [&] { packed->packed().restore(sink, work); });
      copy_file(*original_.open(entry.path), sink, work);
    };
    const InputFile written(place_.write_next(old.path(), [&](const Sink& sink) { fill(sink, work_); }));
    Work aside = work_.aside();
    if (written.size() != entry.original_bytes ||
        !gives_same_bytes([&](const Sink& sink) { fill(sink, aside); }, written))
      throw Error("the unpacked form of " + old.name() + " does not read back, so the file is left as it is");
    place_.replace(old, hard_links_[entry.path]);

    Entry& done = restored_.emplace_back(entry);
    done.stored_bytes = old.size();
    done.storage = packed == nullptr                   ? Storage::edited
                   : packed->index.value().is_opaque() ? Storage::opaque
                                                       : Storage::tensors;
    original_.close(entry.path);
  }

  /// Makes a link of the original one again, if a copy of the bundle has dropped it, or it became a file of its own.
  void restore_link(const Entry& entry) {
    const fs::path path = place_.root() / entry.path;
    const fs::path target = place_.root() / entry.target;
    std::error_code ignored;
    if (!is_present(target) || !is_present(path.parent_path()) || fs::equivalent(path, target, ignored)) return;
    // A link on the way could lead out of the bundle.
    if (!is_inside(path.parent_path(), place_.root()) || !is_inside(target, place_.root())) return;
    Work aside = work_.aside();
    if (is_present(path)) {
      const InputFile own(path);
      const InputFile other(target);
      const auto fill = [&](const Sink& sink) { copy_file(other, sink, aside); };
      if (own.size() != other.size() || !gives_same_bytes(fill, own)) return;
    }
    if (!place_.link(path, target, entry.link == Link::symbolic) && !is_present(path))
      work_.warn(fmt::format("{} cannot be a link to {} there, and is missing", shown(path), shown(target)));
  }

  void retire_manifest() {
    ManifestEdit edit(place_.root(), place_.manifest());
    if (!place_.covers("") && edit.is_needed()) {
      place_.replace_manifest(edit, work_);
      return;
    }
    place_.begin();
    remove_file(edit.path());
    sync_folder(place_.root());
  }

  InPlace place_;
  Original original_;
  Entries entries_;
  std::map<std::string, std::vector<fs::path>> hard_links_;
  Work work_;
  Entries restored_;
};

}  // namespace
}  // namespace storage

Report unpack_in_place(const std::filesystem::path& bundle, const CallOptions& call, const Bases& bases) {
  return storage::InPlaceUnpacker(bundle, call, bases).run();
}

}  // namespace welter
