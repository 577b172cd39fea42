#include "storage/write/new_delta.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.hpp"
#include "storage/format/limits.hpp"

namespace welter::storage {

NewDelta::NewDelta(const Bases& bases, const Original& source, const std::vector<fs::path>& replaced)
    : finder_(bases), base_(finder_.first()), source_(resolved(source.path())) {
  for (const Entry& entry : source.listing().entries) {
    // Two revisions in the Hub's cache may link to one file, which belongs to neither.
    const fs::path path = source.path_of(entry.path);
    if (entry.storage != Storage::folder && is_inside(path, source_)) source_files_.insert(InputFile(path).id());
  }
  for (const fs::path& path : replaced) replaced_.insert(folder_of(path) / path.filename());
  for (const auto& file : base_.files()) refuse_source(file->file);
}

void NewDelta::refuse_source(const InputFile& file) const {
  const auto is_in_source = [&](const fs::path& step) {
    return step == source_ || is_inside(step.parent_path(), source_);
  };
  if (!source_files_.contains(file.id()) && std::ranges::none_of(steps_to(file.path()), is_in_source)) return;
  throw Error(
      fmt::format("the base needs {}, which is part of the source or a link to it: the delta would need what it "
                  "is meant to replace",
                  file.name()));
}

void NewDelta::need(const InputFile& file) {
  if (!needed_.insert(&file).second) return;
  refuse_source(file);
  if (std::ranges::any_of(steps_to(file.path()), [&](const fs::path& step) { return replaced_.contains(step); }))
    throw Error(fmt::format("the base needs {}, which saving here would replace: save to another folder", file.name()));
}

std::optional<FoundTensor> NewDelta::match(const HeaderTensor& tensor, const std::string& path) {
  const std::vector<FoundTensor> found = base_.like(tensor, fs::path(path).parent_path());
  if (found.empty()) return std::nullopt;
  finder_.open_for(found[0]);
  std::size_t deltas = 0;
  for (const FoundTensor* link = found.data(); link != nullptr; link = link->base()) {
    need(link->file->file);
    for (const auto& [name, neighbour] : link->file->surroundings.neighbours) need(neighbour);
    ++deltas;
  }
  if (deltas > kMaxChainPacked) {
    throw Error(
        fmt::format("a delta of {} would be past the limit of {} deltas in a chain: pack against an earlier "
                    "model, or flatten the base first by packing it without one",
                    shown(base_.path()), kMaxChainPacked));
  }
  return found[0];
}

void NewDelta::require_unchanged() const {
  for (const InputFile* file : needed_) file->require_unchanged();
}

}  // namespace welter::storage
