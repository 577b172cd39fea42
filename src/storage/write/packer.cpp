#include "storage/write/packer.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.hpp"
#include "storage/format/limits.hpp"
#include "storage/read/file_names.hpp"

namespace welter::storage {
namespace {

/// The Hub's cache links equal files together, and a user who edits one small file does not expect another to change.
/// So in a copy, links stay links only if that saves this much.
constexpr std::uint64_t kLeastLinkedBytes = 1 << 16;

Entries with_links_settled(Entries entries, Packer::Mode mode) {
  std::uint64_t linked_bytes = 0;
  for (const Entry& entry : entries) linked_bytes += entry.link == Link::none ? 0 : entry.original_bytes;
  const bool keeps_links =
      mode == Packer::Mode::in_place || (mode == Packer::Mode::copy && linked_bytes >= kLeastLinkedBytes);
  for (Entry& entry : entries) {
    if (!keeps_links) {
      entry.link = Link::none;
    } else if (entry.link != Link::none && !is_named_config(entry.path)) {
      entry.storage = Storage::linked;
      entry.original_bytes = 0;
    }
  }
  return entries;
}

}  // namespace

Packer::Packer(Request request, const CallOptions& call)
    : request_(std::move(request)),
      original_(request_.source, request_.mode == Mode::in_place ? Reach::own_files : Reach::for_copy),
      entries_(with_links_settled(original_.listing().entries, request_.mode)),
      work_(call, total_original_bytes(entries_)),
      shared_(request_.mode == Mode::copy
                  ? SharedTensors::Open([this](const std::string& path) { return original_.open(path); })
                  : nullptr) {
  if (request_.mode != Mode::in_place) original_.open_bases(request_.options.source_bases);
  if (!request_.options.bases.empty()) delta_.emplace(request_.options.bases, original_, request_.replaced);
  check_headers();
  for (const Entry& entry : entries_) {
    if (entry.link != Link::none) other_names_.emplace(entry.target, entry.path);
  }
  for (const std::string& warning : original_.warnings()) work_.warn(warning);
  if (delta_) {
    for (const std::string& failure : delta_->base().failures()) work_.warn("in the base, " + failure);
  }
  if (!original_.is_folder()) return;
  for (const LeftOut& left_out : original_.listing().left_out) leave_out(left_out.path, left_out.reason);
  for (const std::string& sentence : missing_shards(request_.source, entries_)) work_.warn(sentence);
}

void Packer::leave_out(const std::string& path, std::string_view reason) {
  left_out_.insert(path);
  work_.warn(fmt::format("{} {}, and is left out of the bundle", shown(original_.path_of(path)), reason));
}

void Packer::check_headers() {
  const std::vector<std::string>& only = request_.options.only;
  if (only.empty() && !delta_) return;
  bool has_match = only.empty();
  for (const Entry& entry : entries_) {
    if (!entry.has_own_bytes()) continue;
    Header header;
    try {
      // A packed file has its original header at hand, even without its base.
      const TensorFile* packed = original_.packed(entry.path);
      header = packed != nullptr ? packed->header
                                 : TensorFile::of_unpacked("", InputFile(original_.path_of(entry.path))).header;
    } catch (const NotSafetensors&) {
      continue;
    }
    for (const HeaderTensor& tensor : header.tensors) {
      if (!is_chosen(tensor.name, only)) continue;
      has_match = true;
      if (delta_) delta_->match(tensor, entry.path);
    }
  }
  if (!has_match) {
    throw Error(fmt::format("no tensor's name matches {}; a glob covers the whole name, as \"*.mlp.*\" does",
                            in_quotes(fmt::format("{}", fmt::join(only, "\" or \"")))));
  }
}

std::vector<Entry*> Packer::files() {
  std::vector<Entry*> files;
  for (Entry& entry : entries_) {
    if (entry.has_own_bytes()) files.push_back(&entry);
  }
  // Weights that load come first, so that they share nothing with those that users leave out of downloads. A config
  // is marked only if weights beside it were packed, so configs come last.
  std::ranges::stable_sort(files, {}, [](const Entry* entry) {
    return is_named_safetensors(entry->path) ? 0 : is_named_config(entry->path) ? 2 : 1;
  });
  return files;
}

/// In a folder, tokenizers, code and the like stay as they are, so that the bundle still loads as a model.
bool Packer::is_bulk_data(const Entry& entry) const {
  constexpr std::uint64_t kMiB = 1 << 20;
  std::vector<fs::path> names = {entry.path};
  for (auto [other, end] = other_names_.equal_range(entry.path); other != end; ++other)
    names.emplace_back(other->second);
  if (std::ranges::any_of(names, is_named_as_weights)) return entry.original_bytes >= kMiB;
  return entry.original_bytes >= 64 * kMiB &&
         std::ranges::none_of(names, [](const fs::path& name) { return name.extension() == ".json"; });
}

std::optional<FilePacker> Packer::choose_packer(const Source& file, const Entry& entry) {
  try {
    return FilePacker::of_tensors(file, request_.options.only, work_);
  } catch (const NotSafetensors& cause) {
    if (is_named_safetensors(entry.path)) {
      work_.warn(fmt::format("{} is stored as opaque bytes, since it cannot be read as safetensors: {}", file.name(),
                             cause.what()));
    }
  }
  if (original_.is_folder() && !(request_.options.only.empty() && is_bulk_data(entry))) return std::nullopt;
  if (!is_named_safetensors(entry.path)) {
    work_.warn(file.name() +
               " is packed as opaque bytes, since it is not in the safetensors format: unpack it before " +
               "use, unless you read it with torch.load after `import welter.torch`");
  }
  return FilePacker::of_opaque_bytes(file, work_);
}

std::optional<Index> Packer::add(Entry& entry, const std::function<void(const Fill&)>& create) {
  const std::shared_ptr<const Source> file = original_.open(entry.path);
  entry.original_bytes = file->size();
  std::optional<Index> index;
  if (std::optional<FilePacker> packer = choose_packer(*file, entry)) {
    if (original_.is_folder()) packer->set_path(request_.prefix + entry.path);
    if (original_.is_folder() && request_.options.share) packer->share(shared_, work_);
    if (delta_) {
      packer->use_base([&](const HeaderTensor& tensor) { return delta_->match(tensor, entry.path); },
                       base_places_for(entry));
    }
    entry.storage = Storage::opaque;
    create([&](const Sink& sink) {
      note_packed(entry, index.emplace(std::move(*packer).write(sink, work_)));
      file->require_unchanged();
    });
    return index;
  }

  std::optional<EditedConfig> edited;
  if (is_named_config(entry.path) && folders_with_tensors_.contains(fs::path(entry.path).parent_path())) {
    if (file->size() <= kMaxConfigBytes / 2) edited = mark_config(file->read_all());
    if (!edited)
      work_.warn(file->name() +
                 " is not a JSON object of at most 32 MiB, so it is copied without a quantization_config");
  }
  const MemorySource marked(bytes_of(edited ? std::string_view(edited->text) : ""), file->name());
  const Source& stored = edited ? marked : *file;
  entry.storage = edited ? Storage::edited : Storage::copied;
  entry.stored_bytes = stored.size();
  if (edited) entry.insertions = edited->insertions;
  create([&](const Sink& sink) { entry.checksum = copy_file(stored, sink, work_); });
  file->require_unchanged();
  return std::nullopt;
}

std::vector<std::string> Packer::base_places_for(const Entry& entry) {
  const fs::path& bundle = request_.options.final_path.empty() ? request_.destination : request_.options.final_path;
  const fs::path folder = original_.is_folder() ? (bundle / entry.path).parent_path() : folder_of(bundle);
  const fs::path& base = delta_.value().base().path();
  std::vector<std::string> places = places_to_store(base, folder);
  if (!places.empty()) return places;
  assumed_base_ = folder_of(bundle) / (is_folder(base) ? resolved(base) : base).filename();
  return {assumed_base_.lexically_relative(resolved(folder))};
}

void Packer::note_packed(Entry& entry, const Index& index) {
  entry.describe(index);
  if (index.base && index.base->sha256) base_hashes_[entry.path] = *index.base->sha256;
  if (index.is_opaque()) return;
  folders_with_tensors_.insert(fs::path(entry.path).parent_path());
  for (auto [other, end] = other_names_.equal_range(entry.path); other != end; ++other) {
    folders_with_tensors_.insert(fs::path(other->second).parent_path());
  }
}

void Packer::adopt(Entry& entry, const TensorFile& file) {
  note_packed(entry, file.index.value());
  for (const Segment& segment : file.index.value().segments) {
    if (!request_.options.share || segment.kind != Segment::Kind::blob) continue;
    naming_damage(file.file.name(), [&] {
      shared_.add(request_.prefix + entry.path, 0, segment, file.packed().data_of(segment).chunks());
    });
  }
  work_.advance(entry.original_bytes);
}

void Packer::finish() {
  std::erase_if(entries_, [&](const Entry& entry) {
    return left_out_.contains(entry.path) || (entry.link != Link::none && left_out_.contains(entry.target));
  });
  work_.advance(0);
  if (!delta_) return;
  delta_->require_unchanged();
  const std::string base = shown(delta_->base().path());
  if (base_hashes_.empty()) {
    work_.warn(fmt::format("no tensor is smaller as a difference from {}, so the bundle does not need it", base));
  } else if (!assumed_base_.empty()) {
    work_.warn(
        fmt::format("a delta stores no absolute path, and none other leads to {}: name it with --base when you "
                    "read the delta, or make {} a link to it",
                    base, shown(assumed_base_)));
  }
}

Report Packer::report(std::uint64_t manifest_bytes) const {
  std::vector<Sha256> hashes;
  for (const auto& [path, hash] : base_hashes_) hashes.push_back(hash);
  Report report = report_of(entries_, manifest_bytes, hashes, work_);
  report.left_out.assign(left_out_.begin(), left_out_.end());
  return report;
}

}  // namespace welter::storage
