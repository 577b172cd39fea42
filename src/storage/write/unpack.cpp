// `unpack`: all of a bundle, a part of it, or what is left of it.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/text.hpp"
#include "storage/read/file_names.hpp"
#include "storage/read/original.hpp"
#include "storage/read/stored_bundle.hpp"
#include "storage/write/excerpt.hpp"
#include "storage/write/file_packer.hpp"
#include "storage/write/staging.hpp"

namespace welter {
namespace storage {
namespace {

constexpr std::string_view kSalvagedEnding = ".salvaged";

/// Decides what will be written, and checks all that can be checked before that.
class Unpacker {
 public:
  struct Output {
    const Entry* entry;
    std::optional<Excerpt> excerpt{};  ///< None for the whole file.
    std::string_view ending{};         ///< Added to its name.
    bool is_unlisted = false;          ///< Its entry is of `whole_folder_`, and not of the manifest.
  };

  Unpacker(const fs::path& bundle, const CallOptions& call, const UnpackOptions& options, bool takes_unlisted)
      : options_(options), stored_(open(bundle)), work_(call, total_original_bytes(stored_.entries())) {
    for (const Entry& entry : stored_.entries()) {
      if (entry.storage == Storage::folder || stored_.passes_over(entry, work_)) continue;
      if (options_.salvage) {
        plan_salvage(entry);
      } else {
        plan(entry);
      }
    }
    stored_.warn_of_unlisted(work_,
                             options_.only.empty() && takes_unlisted ? plan_unlisted() : std::set<std::string>());
    if (losses_.empty()) stored_.finder().require_all_used();
    if (outputs_.empty() && losses_.empty() && !options_.only.empty()) {
      throw Error(fmt::format("no file's path and no tensor's name matches {}; a glob covers the whole of one",
                              in_quotes(fmt::format("{}", fmt::join(options_.only, "\" or \"")))));
    }
  }

  Report to_path(const fs::path& destination) {
    if (stored_.is_single_file()) {
      if (outputs_.empty()) return report();
      Staging staging(stored_.path(), destination.native() + std::string(outputs_[0].ending));
      staging.add_file("", Permissions::for_copy_of(stored_.path()),
                       [&](const Sink& sink) { write(outputs_[0], sink); });
      work_.advance(0);
      staging.publish();
      return report();
    }
    Staging staging(stored_.path(), destination);
    add_folders(staging);
    // Links come last, and are files of their own if their target was left out or the file system has no links.
    std::set<std::string_view> whole;
    for (const bool wants_links : {false, true}) {
      for (const Output& output : outputs_) {
        const Entry& entry = *output.entry;
        if ((entry.link != Link::none) != wants_links) continue;
        if (!output.excerpt) whole.insert(entry.path);
        if (wants_links && !output.excerpt && whole.contains(entry.target) &&
            staging.add_link(entry.path, entry.target, entry.link == Link::symbolic)) {
          continue;
        }
        const Permissions permissions =
            Permissions::for_copy_of(output.is_unlisted ? whole_folder_.value().path_of(entry.path)
                                                        : stored_.path_of(stored_.stored_form(entry)));
        staging.add_file(entry.path + std::string(output.ending), permissions.with_execution(entry.is_executable),
                         [&](const Sink& sink) { write(output, sink); });
      }
    }
    work_.advance(0);
    staging.publish();
    return report();
  }

  Report to_stream(const std::function<void(Bytes)>& give) {
    if (outputs_.size() != 1) {
      throw Error(fmt::format("a pipe takes one file, and {} gives {}: choose one with --only", shown(stored_.path()),
                              outputs_.size()));
    }
    // What has gone into a pipe cannot be taken back.
    if (!options_.salvage) stored_.require_base_hash(*outputs_[0].entry, work_);
    work_.is_in_order = true;
    write(outputs_[0], [&](std::uint64_t /*offset*/, Bytes bytes) { give(bytes); });
    work_.advance(0);
    return report();
  }

 private:
  StoredBundle open(const fs::path& bundle) {
    if (!options_.salvage) return {bundle, options_.bases};
    std::optional<StoredBundle> stored;
    const auto failure = failure_of([&] { stored.emplace(bundle, options_.bases); });
    if (stored) return std::move(*stored);
    if (!is_folder(bundle)) {
      if (!looks_packed(InputFile(bundle))) throw Error(*failure);
      const Entry damaged = {bundle.filename(), Storage::tensors, false, 0, InputFile(bundle).size(), kUnknownChecksum};
      return {bundle, {{damaged}}, options_.bases};
    }
    Manifest found = manifest_from_files(bundle);
    if (std::ranges::none_of(found.entries, &Entry::is_packed)) throw Error(*failure);
    losses_.push_back(*failure +
                      "; so files that are not packed are restored unchecked, and missing ones may go unnoticed");
    std::ranges::move(missing_shards(bundle, found.entries), std::back_inserter(losses_));
    return {bundle, std::move(found), options_.bases};
  }

  [[nodiscard]] bool is_wanted_whole(const Entry& entry) const { return is_chosen(entry.path, options_.only); }
  [[nodiscard]] bool has_tensors(const Entry& entry) const {
    return stored_.stored_form(entry).storage == Storage::tensors;
  }

  void plan(const Entry& entry) {
    if (is_wanted_whole(entry)) {
      stored_.require_restorable(entry, work_);
      outputs_.push_back({&entry});
    } else if (has_tensors(entry)) {
      Excerpt excerpt(stored_.open_packed(entry));
      excerpt.keep_only(options_.only);
      if (excerpt.is_empty()) return;
      excerpt.open_needs(stored_.finder());
      outputs_.push_back({&entry, std::move(excerpt)});
    }
  }

  /// What was saved into the folder after packing is restored too, such as a tokenizer, a later checkpoint or a bundle
  /// of its own, since the user may delete the folder next. Hidden files are those of Git hosts and file managers.
  /// Returns the paths that it takes.
  std::set<std::string> plan_unlisted() {
    std::set<std::string> wanted;
    for (const std::string& name : stored_.unlisted()) {
      if (!fs::path(name).filename().native().starts_with('.')) wanted.insert(name);
    }
    std::set<std::string> taken;
    if (wanted.empty()) return taken;
    const auto attempt = [&](const std::function<void()>& action) {
      if (!options_.salvage) return action();
      if (const auto failure = failure_of(action))
        losses_.push_back("what the manifest does not list, since " + *failure);
    };
    attempt([&] {
      Original& folder = whole_folder_.emplace(stored_.path(), Reach::for_copy);
      folder.open_bases(stored_.finder());
      Work aside = work_.aside();
      for (const Entry& entry : folder.listing().entries) {
        fs::path top = entry.path;
        while (!top.empty() && !wanted.contains(top)) top = top.parent_path();
        if (top.empty()) continue;
        taken.insert(top);
        if (entry.storage == Storage::folder) {
          unlisted_folders_.push_back(entry.path);
          continue;
        }
        attempt([&] {
          if (options_.salvage) copy_file(*folder.open(entry.path), discard, aside);
          outputs_.push_back({.entry = &entry, .is_unlisted = true});
        });
      }
    });
    for (const std::string& name : taken)
      work_.warn(shown(stored_.path() / name) + " was added after packing, and is restored as it is now");
    return taken;
  }

  void plan_salvage(const Entry& entry) {
    Work aside = work_.aside();
    const std::size_t earlier = outputs_.size();
    const auto failure = failure_of([&] {
      plan(entry);
      if (outputs_.size() == earlier) return;
      outputs_.back().excerpt ? outputs_.back().excerpt->write(discard, aside) : stored_.restore(entry, discard, aside);
    });
    if (!failure) return;
    outputs_.erase(outputs_.begin() + static_cast<std::ptrdiff_t>(earlier), outputs_.end());
    losses_.push_back(failure->substr(0, failure->find("; `welter unpack --salvage`")));
    if (!has_tensors(entry)) return;

    std::vector<std::string> lost_names;
    std::optional<Excerpt> excerpt;
    failure_of([&] { excerpt = what_is_left_of(stored_.stored_form(entry), lost_names); });
    if (!excerpt) return;
    if (!is_wanted_whole(entry)) excerpt->keep_only(options_.only);
    excerpt->keep_intact(aside, lost_names);
    for (const std::string& name : lost_names)
      losses_.push_back(fmt::format("the tensor {} of {}", in_quotes(name), printable(entry.path)));
    if (!excerpt->is_empty()) outputs_.push_back({&entry, std::move(excerpt), kSalvagedEnding});
  }

  std::optional<Excerpt> what_is_left_of(const Entry& entry, std::vector<std::string>& lost_names) const {
    InputFile file(stored_.path_of(entry));
    Index index;
    if (failure_of([&] { index = read_index_alone(file); })) return Excerpt::of_blobs(std::move(file), lost_names);
    // A file with another index than the manifest lists is another model's.
    if (entry.checksum != kUnknownChecksum && entry.checksum != index.seal.checksum) return std::nullopt;
    TensorFile opened = TensorFile::of_index(entry.path, std::move(file), std::move(index), stored_.path_of(entry));
    // Tensors that need nothing else are still good.
    failure_of([&] { stored_.finder().open_for(opened); });
    return Excerpt(std::move(opened));
  }

  void add_folders(Staging& staging) const {
    std::set<std::string> needed;
    for (const Output& output : outputs_) {
      for (fs::path folder = output.entry->path; folder.has_parent_path();)
        needed.insert(folder = folder.parent_path());
    }
    staging.add_folder("", stored_.path());
    for (const Entry& entry : stored_.entries()) {
      if (entry.storage != Storage::folder || !(options_.only.empty() || needed.contains(entry.path))) continue;
      // Git and the Hub drop empty folders.
      const fs::path folder = stored_.path_of(entry);
      staging.add_folder(entry.path, is_present(folder) ? folder : stored_.path());
    }
    for (const std::string& name : unlisted_folders_) staging.add_folder(name, stored_.path() / name);
  }

  void write(const Output& output, const Sink& sink) {
    if (output.is_unlisted) {
      copy_file(*whole_folder_.value().open(output.entry->path), sink, work_);
      return;
    }
    output.excerpt ? output.excerpt->write(sink, work_) : stored_.restore(*output.entry, sink, work_);
  }

  Report report() {
    Report report = stored_.report(work_);
    report.losses = losses_;
    if (options_.only.empty() && losses_.empty()) return report;
    report.files.clear();
    report.original_bytes = report.stored_bytes = 0;
    for (const Output& output : outputs_) {
      FileReport& file = report.files.emplace_back(output.entry->report());
      file.path += output.ending;
      if (output.excerpt) file.original_bytes = output.excerpt->bytes();
      report.original_bytes += file.original_bytes;
      report.stored_bytes += file.stored_bytes;
    }
    return report;
  }

  const UnpackOptions& options_;
  std::vector<std::string> losses_;
  StoredBundle stored_;
  Work work_;
  std::optional<Original> whole_folder_;
  std::vector<std::string> unlisted_folders_;
  std::vector<Output> outputs_;
};

}  // namespace
}  // namespace storage

Report unpack(const std::filesystem::path& bundle, const std::filesystem::path& destination, const CallOptions& call,
              const UnpackOptions& options) {
  storage::refuse_existing(destination);
  return storage::Unpacker(bundle, call, options, true).to_path(destination);
}

Report unpack_to_stream(const std::filesystem::path& bundle,
                        const std::function<void(std::span<const std::byte>)>& write, const CallOptions& call,
                        const UnpackOptions& options) {
  return storage::Unpacker(bundle, call, options, false).to_stream(write);
}

}  // namespace welter
