// `pack --in-place`. The weights come first, then the manifest, and last the marks of configs, since only a manifest
// tells a marked config from an original that looks like one.
#include <fmt/core.h>

#include <algorithm>

#include "base/text.hpp"
#include "base/writers.hpp"
#include "storage/read/file_names.hpp"
#include "storage/write/in_place.hpp"
#include "storage/write/packer.hpp"

namespace welter {
namespace storage {
namespace {

class InPlacePacker {
 public:
  InPlacePacker(const fs::path& path, const CallOptions& call, const PackOptions& options)
      : path_(path),
        place_(path),
        packer_({path, path, options, Packer::Mode::in_place, place_.prefix()}, call),
        original_(packer_.original()),
        hard_links_(hard_links_in(path, packer_.entries())) {
    place_.refuse_links_outside(original_.listing());
    if (!original_.is_folder() && !place_.root().empty() && !is_named_as_weights(path)) {
      throw Error(fmt::format("{} is a side file of the bundle {}, whose readers need it as it is", shown(path),
                              shown(place_.root())));
    }
    for (const Entry& entry : packer_.entries()) {
      const TensorFile* packed = original_.packed(entry.path);
      if (packed == nullptr || !packed->index.value().base) continue;
      throw Error(packed->file.name() + " is a delta, and would stay one: to flatten it, pack it to a new place");
    }
  }

  Report run() {
    Writers writers;
    for (Entry* entry : packer_.files()) {
      if (const TensorFile* packed = original_.packed(entry->path)) {
        packer_.adopt(*entry, *packed);
        continue;
      }
      try {
        if (!is_present(original_.path_of(entry->path))) throw Changed("it has been deleted");
        const InputFile file(original_.path_of(entry->path));
        if (writers.have_open(file)) throw Changed(file.name() + " is open for writing");
        pack_file(*entry, file);
      } catch (const Changed& change) {
        if (!original_.is_folder()) throw Error(std::string(change.what()) + ", and is left as it is");
        packer_.leave_out(entry->path, "is still being written");
      }
    }
    packer_.finish();
    const std::uint64_t manifest_bytes = place_.root().empty() ? 0 : write_manifest();
    write_configs();
    place_.finish();
    return packer_.report(place_.prefix().empty() && original_.is_folder() ? manifest_bytes : 0);
  }

 private:
  struct Config {
    std::string name;
    InputFile old;
    std::string text;
  };

  void pack_file(Entry& entry, const InputFile& file) {
    fs::path next;
    std::string text;
    // A config that is a link gets a file of its own, since its target may be marked when it is not.
    const auto is_rewritten_config = [&] {
      return entry.storage == Storage::edited || original_.is_marked(entry.path) || entry.link != Link::none;
    };
    const std::optional<Index> index = packer_.add(entry, [&](const Fill& fill) {
      if (entry.is_packed()) {
        next = place_.write_next(file.path(), fill);
      } else if (is_rewritten_config()) {
        text.resize(entry.stored_bytes);
        fill([&](std::uint64_t offset, Bytes bytes) { std::ranges::copy(text_of(bytes), text.data() + offset); });
      } else {
        fill(discard);
      }
    });
    if (index) {
      read_back(next, file);
      place_.replace(file, hard_links_[entry.path]);
    } else if (is_rewritten_config() && (entry.link != Link::none || text != file.read_all())) {
      configs_.push_back({entry.path, file, std::move(text)});
    }
  }

  void read_back(const fs::path& next, const InputFile& original) {
    const std::string subject = "the packed form of " + original.name();
    InputFile written(next);
    Index index = naming_damage(subject, [&] { return read_index(written); });
    TensorFile packed = TensorFile::of_index("", std::move(written), std::move(index), original.path());
    BaseFinder({}).open_for(packed);
    Work aside = packer_.work().aside();
    const bool is_same = naming_damage(subject, [&] {
      return packed.index.value().original_file_bytes() == original.size() &&
             gives_same_bytes([&](const Sink& sink) { packed.packed().restore(sink, aside); }, original);
    });
    original.require_unchanged();
    if (!is_same) throw Error(subject + " does not restore the original, which is left as it is");
  }

  std::uint64_t write_manifest() {
    const Manifest old = place_.manifest();
    ManifestEdit edit(place_.root(), old);
    edit.remove_if([&](const Entry& entry) { return place_.covers(entry.path); });
    for (Entry entry : packer_.entries()) {
      entry.path.insert(0, place_.prefix());
      if (entry.link != Link::none) entry.target.insert(0, place_.prefix());
      edit.add(std::move(entry));
    }
    // A config that was a link has become a file of its own. It is still restored as one, unless either has changed.
    const Entries now = edit.entries();
    const auto is_as_before = [&](const std::string& path) {
      const Entry* entry = find_entry(now, path);
      return entry != nullptr && entry->link == Link::none &&
             entry->checksum == find_entry(old.entries, path)->checksum;
    };
    for (const Entry& entry : old.entries) {
      if (entry.link != Link::none && entry.has_own_bytes() && is_as_before(entry.path) && is_as_before(entry.target))
        edit.add(entry);
    }
    return place_.replace_manifest(edit, packer_.work());
  }

  void write_configs() {
    // Links come first, while they still lead to the file that was read.
    std::ranges::stable_sort(configs_, {}, [](const Config& config) { return !fs::is_symlink(config.old.path()); });
    for (const Config& config : configs_) {
      try {
        place_.write_next(config.old.path(), [&](const Sink& sink) { sink(0, bytes_of(config.text)); });
        place_.replace(config.old, hard_links_[config.name]);
      } catch (const Changed& change) {
        packer_.work().warn(std::string(change.what()) + ", and is left as it is: run `welter update` afterwards");
      }
    }
  }

  fs::path path_;
  InPlace place_;
  Packer packer_;
  const Original& original_;
  std::map<std::string, std::vector<fs::path>> hard_links_;
  std::vector<Config> configs_;
};

}  // namespace
}  // namespace storage

Report pack_in_place(const std::filesystem::path& path, const CallOptions& call, const PackOptions& options) {
  if (!options.bases.empty() || !options.source_bases.empty()) {
    throw Error(
        "--in-place rules out --base, since the only copy of a model would come to depend on another: pack the delta "
        "to a new place, verify it, and then delete the original");
  }
  return storage::InPlacePacker(path, call, options).run();
}

}  // namespace welter
