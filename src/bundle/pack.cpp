#include "bundle/pack.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "bundle/file_packer.hpp"
#include "bundle/limits.hpp"
#include "bundle/packed_file.hpp"
#include "bundle/staging.hpp"
#include "bundle/text.hpp"
#include "bundle/walk.hpp"

namespace welter {
namespace bundle {
namespace {

bool is_named_safetensors(const fs::path& path) { return path.extension() == ".safetensors"; }

/// In a folder, tokenizers, code and the like stay as they are, so that the bundle still loads as a model.
bool is_bulk_data(const fs::path& path, std::uint64_t bytes) {
  constexpr std::array kWeightExtensions = {".bin", ".ckpt", ".gguf",        ".h5",        ".msgpack",
                                            ".npy", ".npz",  ".onnx",        ".onnx_data", ".ot",
                                            ".pt",  ".pth",  ".safetensors", ".tflite"};
  constexpr std::uint64_t kMiB = 1 << 20;
  if (std::ranges::count(kWeightExtensions, path.extension().native()) > 0) return bytes >= kMiB;
  return bytes >= 64 * kMiB && path.extension() != ".json";
}

void refuse_packed_file(const Source& source) {
  if (!looks_packed(source)) return;
  try {
    read_index(source);
  } catch (const codec::Damaged&) {
    return;  // Whatever it is, it round-trips as opaque bytes.
  }
  throw Error(source.name() + " is already packed");
}

/// Packs a source's entries, into a staging area if there is one.
class Packer {
 public:
  Packer(const fs::path& source, std::vector<std::string> only, const Job& job)
      : source_(source),
        is_folder_(is_folder(source)),
        only_(std::move(only)),
        entries_(list_source()),
        work_(job, total_original_bytes(entries_)) {
    require_a_match();
  }

  std::function<void(const std::string&, Index)> on_tensors;

  Report run(Staging* staging) {
    staging_ = staging;
    if (staging_ != nullptr && is_folder_) staging_->add_folder("");
    // A config is marked only if weights beside it were packed, so configs come last.
    for (const bool wants_configs : {false, true}) {
      for (Entry& entry : entries_) {
        if (is_config(entry) == wants_configs) add(entry);
      }
    }
    std::uint64_t manifest_bytes = 0;
    if (is_folder_) {
      add_file({std::string(kManifestName)},
               [&](const Sink& sink) { manifest_bytes = write_manifest(entries_, sink); });
    }
    work_.advance(0);
    if (staging_ != nullptr) staging_->publish();
    return report_of(entries_, manifest_bytes, work_);
  }

 private:
  [[nodiscard]] Manifest list_source() const {
    if (!is_folder_) return {{source_.filename(), Storage::copied, false, InputFile(source_).size()}};
    if (is_bundle_folder(source_))
      throw Error(fmt::format("{} is already a bundle: it has a {}", shown(source_), kManifestName));
    return list_folder(source_);
  }

  [[nodiscard]] fs::path path_of(const Entry& entry) const { return is_folder_ ? source_ / entry.path : source_; }
  [[nodiscard]] bool is_config(const Entry& entry) const {
    return is_folder_ && entry.storage != Storage::folder && fs::path(entry.path).filename() == "config.json";
  }

  /// Refuses what can be seen from headers, before hours are spent on the rest.
  void require_a_match() const {
    bool has_match = only_.empty();
    for (const Entry& entry : entries_) {
      if (entry.storage == Storage::folder) continue;
      const InputFile file(path_of(entry));
      refuse_packed_file(file);
      if (has_match) continue;
      try {
        const std::vector<std::byte> preamble = read_preamble(file);
        has_match = std::ranges::any_of(parse_header(preamble, file.size() - preamble.size()).tensors,
                                        [&](const HeaderTensor& tensor) { return is_chosen(tensor.name, only_); });
      } catch (const NotSafetensors&) {
        continue;
      }
    }
    if (!has_match) {
      throw Error(fmt::format("no tensor's name matches {}; a glob covers the whole name, as \"*.mlp.*\" does",
                              in_quotes(fmt::format("{}", fmt::join(only_, "\" or \"")))));
    }
  }

  void add_file(const Entry& entry, const std::function<void(const Sink&)>& fill) {
    if (staging_ == nullptr) return fill(discard);
    staging_->add_file(is_folder_ ? entry.path : "", entry.is_executable, fill);
  }

  void add(Entry& entry) {
    if (entry.storage == Storage::folder) {
      if (staging_ != nullptr) staging_->add_folder(entry.path);
      return;
    }
    const InputFile file(path_of(entry));
    entry.original_bytes = file.size();
    add_file(entry, [&](const Sink& sink) {
      if (std::optional<FilePacker> packer = choose_packer(file, entry))
        return add_packed(std::move(*packer), entry, sink);
      if (is_config(entry) && folders_with_tensors_.contains(fs::path(entry.path).parent_path())) {
        return add_config(file, entry, sink);
      }
      add_copy(file, entry, sink);
    });
    file.require_unchanged();
  }

  std::optional<FilePacker> choose_packer(const InputFile& file, const Entry& entry) {
    try {
      return FilePacker::of_tensors(file, only_, work_);
    } catch (const NotSafetensors& cause) {
      if (is_named_safetensors(entry.path) || !is_folder_) {
        work_.warn(fmt::format("{} is stored as opaque bytes, since it cannot be read as safetensors: {}", file.name(),
                               cause.what()));
      }
    }
    if (is_folder_ && !(only_.empty() && is_bulk_data(entry.path, file.size()))) return std::nullopt;
    if (is_folder_ && !is_named_safetensors(entry.path)) {
      work_.warn(file.name() + " is stored as opaque bytes: it is not safetensors, so it loads only after unpacking");
    }
    return FilePacker::of_opaque_bytes(file);
  }

  void add_packed(FilePacker packer, Entry& entry, const Sink& sink) {
    Index index = std::move(packer).write(sink, work_);
    entry.describe(index);
    if (index.is_opaque()) return;
    folders_with_tensors_.insert(fs::path(entry.path).parent_path());
    if (on_tensors) on_tensors(entry.path, std::move(index));
  }

  void add_config(const InputFile& file, Entry& entry, const Sink& sink) {
    std::vector<std::byte> scratch;
    std::optional<EditedConfig> edited;
    if (file.size() <= kMaxConfigBytes / 2) edited = mark_config(codec::text_of(file.view(0, file.size(), scratch)));
    if (!edited) {
      work_.warn(file.name() +
                 " is not a JSON object of at most 32 MiB, so it is copied without a quantization_config");
      return add_copy(file, entry, sink);
    }
    entry.storage = Storage::edited;
    entry.insertions = edited->insertions;
    add_copy(MemorySource(codec::bytes_of(edited->text), file.name()), entry, sink);
  }

  void add_copy(const Source& source, Entry& entry, const Sink& sink) {
    entry.stored_bytes = source.size();
    entry.checksum = copy_file(source, sink, work_);
  }

  fs::path source_;
  bool is_folder_;
  std::vector<std::string> only_;
  Manifest entries_;
  Work work_;
  Staging* staging_ = nullptr;
  std::set<fs::path> folders_with_tensors_;
};

}  // namespace

Report rehearse_pack(const fs::path& source, const Job& job,
                     const std::function<void(const std::string&, Index)>& on_tensors) {
  Packer packer(source, {}, job);
  packer.on_tensors = on_tensors;
  return packer.run(nullptr);
}

}  // namespace bundle

Report pack(const std::filesystem::path& source, const std::filesystem::path& destination,
            const std::vector<std::string>& only, const Job& job) {
  bundle::Packer packer(source, only, job);
  bundle::Staging staging(source, destination);
  return packer.run(&staging);
}

}  // namespace welter
