#include "storage/read/base.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.hpp"
#include "storage/codec/dispatch.hpp"
#include "storage/format/blob.hpp"
#include "storage/format/limits.hpp"
#include "storage/read/file_names.hpp"
#include "storage/read/journal.hpp"
#include "storage/read/walk.hpp"

namespace welter::storage {
namespace {

/// A base that is not packed has no checksums at hand. For each file of a delta, the first chunks of so many of its
/// tensors are read, which tells a wrong base at once. Any other difference is found when the tensor is decoded.
constexpr int kProbes = 16;

std::string_view without_first_part(std::string_view name) { return name.substr(name.find('.') + 1); }

bool have_same_rows(const TensorType& left, const TensorType& right) {
  return left.dtype == right.dtype && left.shape.size() == right.shape.size() &&
         (left.shape.empty() || std::equal(left.shape.begin() + 1, left.shape.end(), right.shape.begin() + 1));
}

}  // namespace

Base::Base(fs::path path) : path_(std::move(path)) {
  finish_journals_around(path_);
  if (!is_folder(path_)) {
    add_file(path_, path_.filename());
    return;
  }
  std::set<std::string> names;
  for (const Entry& entry : list_weights(path_)) {
    if (is_named_safetensors(entry.path)) names.insert(entry.path);
  }
  // A manifest knows the safetensors files that have other names. Each file checks itself, so it is not needed.
  failure_of([&] {
    for (const Entry& entry : read_manifest(InputFile(path_ / kManifestName)).entries) {
      if (entry.storage == Storage::tensors) names.insert(entry.path);
    }
  });
  for (const std::string& name : names) add_file(path_ / name, name);
}

void Base::add_file(const fs::path& path, const std::string& name) {
  const auto failure =
      failure_of([&] { files_.push_back(std::make_shared<TensorFile>(TensorFile::open(path, name))); });
  if (failure) return failures_.push_back(*failure);
  for (const HeaderTensor& tensor : files_.back()->header.tensors) {
    by_name_.emplace(tensor.name, FoundTensor{files_.back(), &tensor});
    by_shortened_name_.emplace(without_first_part(tensor.name), FoundTensor{files_.back(), &tensor});
  }
}

std::vector<FoundTensor> Base::like(const HeaderTensor& tensor, const fs::path& folder) const {
  std::vector<FoundTensor> found;
  // A head on a model puts one more part before its tensors' names, so either side may have that part alone.
  for (auto [next, end] : {by_name_.equal_range(tensor.name), by_name_.equal_range(without_first_part(tensor.name)),
                           by_shortened_name_.equal_range(tensor.name)}) {
    for (; next != end; ++next) {
      const FoundTensor& own = next->second;
      if (have_same_rows(own.header->type, tensor.type) &&
          std::ranges::count(found, own.header, &FoundTensor::header) == 0)
        found.push_back(own);
    }
  }
  std::ranges::stable_sort(found, {}, [&](const FoundTensor& own) {
    return std::tuple(own.header->name != tensor.name, fs::path(own.file->path).parent_path() != folder,
                      std::ranges::count(own.file->path, '/'));
  });
  return found;
}

// NOLINTBEGIN(misc-no-recursion): no deeper than kMaxChainRead.

/// The search for the base tensor of one segment.
class BaseFinder::Search {
 public:
  Search(BaseFinder& finder, const TensorFile& file, const Segment& segment)
      : finder_(finder), file_(file), segment_(segment), expected_(segment.base_tensor.value().checksums) {}

  FoundTensor run() && {
    for (const fs::path& path : finder_.given_) add_base(finder_.open(path));
    for (const BasePlace& place : file_.base_places) {
      if (!is_present(place.path)) {
        note(printable(place.name()) + (place.hub_name.empty() ? " is not there" : " is not in the Hub's cache"));
      } else if (const auto failure = failure_of([&] { add_base(finder_.open(place.path)); })) {
        note(*failure);
      }
    }
    if (auto found = choose(candidates_by_name())) return *found;
    // A shared tensor may have had another name in the file that holds it.
    if (auto found = segment_.kind == Segment::Kind::shared ? choose(all_tensors()) : std::nullopt) return *found;
    throw Error(failure_of_base_ ? *failure_of_base_ : message());
  }

 private:
  struct Candidate {
    FoundTensor tensor;
    const Base* base;
  };

  void add_base(const Base& base) {
    if (std::ranges::count(bases_, &base) == 0) bases_.push_back(&base);
  }
  void note(const std::string& finding) {
    if (findings_.find(finding) == std::string::npos) findings_ += finding + "; ";
  }

  [[nodiscard]] std::vector<Candidate> candidates_by_name() const {
    std::vector<Candidate> candidates;
    for (const Base* base : bases_) {
      std::vector<FoundTensor> found;
      for (const HeaderTensor* tensor : file_.tensors_of(segment_)) {
        std::ranges::move(base->like(*tensor, fs::path(file_.index.value().path).parent_path()),
                          std::back_inserter(found));
      }
      // A delta may lie in its base's folder, beside others. Their copy of a tensor is the last resort.
      std::ranges::stable_sort(found, {}, [](const FoundTensor& tensor) { return tensor.chain_segment() != nullptr; });
      for (FoundTensor& tensor : found) {
        if (!tensor.is_blob() || has_values(tensor, expected_.size())) candidates.push_back({std::move(tensor), base});
      }
    }
    return candidates;
  }

  [[nodiscard]] std::vector<Candidate> all_tensors() const {
    std::vector<Candidate> candidates;
    for (const Base* base : bases_) {
      for (const auto& file : base->files()) {
        for (const HeaderTensor& tensor : file->header.tensors) {
          if (has_values({file, &tensor}, 1)) candidates.push_back({{file, &tensor}, base});
        }
      }
    }
    return candidates;
  }

  /// Whether a tensor's first `chunks` have the checksums that the delta has for them. A damaged one has not.
  [[nodiscard]] bool has_values(const FoundTensor& tensor, std::size_t chunks) const {
    // The delta has zeros for the chunks past the end of its base tensor.
    chunks = std::min<std::size_t>(chunks, std::ranges::find(expected_, 0) - expected_.begin());
    if (chunks == 0) return true;
    if (chunk_count(tensor.bytes()) < chunks) return false;
    bool is_same = false;
    failure_of([&] {
      std::map<const HeaderTensor*, std::uint64_t>& known = finder_.first_checksums_;
      if (!known.contains(tensor.header)) known.emplace(tensor.header, tensor.checksums(1)[0]);
      is_same = known[tensor.header] == expected_[0] &&
                (chunks == 1 || std::ranges::equal(tensor.checksums(chunks), std::span(expected_).first(chunks)));
    });
    return is_same;
  }

  std::optional<FoundTensor> choose(const std::vector<Candidate>& candidates) {
    for (const Candidate& candidate : candidates) {
      const FoundTensor& tensor = candidate.tensor;
      if (std::ranges::count(finder_.chain_, tensor.chain_segment()) > 0) continue;
      // Comparing a tensor that is not packed means reading it, which is worth it only to tell it from another.
      const bool is_last = &candidate == &candidates.back() && segment_.kind != Segment::Kind::shared;
      if (!has_values(tensor, !is_last ? expected_.size() : finder_.probes_left_-- > 0 ? 1 : 0)) continue;
      if (const auto failure = failure_of([&] { finder_.open_for(tensor); })) {
        if (!failure_of_base_) failure_of_base_ = failure;
        continue;
      }
      for (auto base = bases_.begin(); *base != candidate.base; ++base) finder_.fits_[*base][file_.file.name()] = false;
      finder_.fits_[candidate.base].try_emplace(file_.file.name(), true);
      return tensor;
    }
    return std::nullopt;
  }

  std::string message() {
    const std::vector<const HeaderTensor*> tensors = file_.tensors_of(segment_);
    for (const Base* base : bases_) {
      note(fmt::format("{} is not the base, or has changed: it lacks the values of {}", shown(base->path()),
                       tensors.empty() ? "a tensor" : in_quotes(tensors[0]->name)));
      if (!base->failures().empty()) note(base->failures()[0]);
    }
    const std::vector<BasePlace>& places = file_.base_places;
    const bool is_on_hub = !places.empty() && !places.back().hub_name.empty();
    return fmt::format(
        "{} is a delta, and needs the base that it was packed against: {}name it with --base{}, or base= "
        "in Python",
        file_.file.name(), findings_, is_on_hub ? ' ' + printable(places.back().hub_name) : "");
  }

  BaseFinder& finder_;
  const TensorFile& file_;
  const Segment& segment_;
  const std::vector<std::uint64_t>& expected_;
  std::vector<const Base*> bases_;
  std::string findings_;
  std::optional<std::string> failure_of_base_;  ///< Why a tensor with the right values cannot be decoded itself.
};

const Base& BaseFinder::open(const fs::path& path) {
  const Base*& known = by_path_[path];
  if (known == nullptr) {
    const fs::path real = is_folder(path) ? resolved(path) : folder_of(path) / path.filename();
    known = &bases_.try_emplace(real, path).first->second;
  }
  return *known;
}

const Base& BaseFinder::first() {
  const Base& base = open(given_.at(0));
  const auto has_tensors = [](const auto& file) { return !file->header.tensors.empty(); };
  if (std::ranges::any_of(base.files(), has_tensors)) return base;
  throw Error(base.failures().empty() ? shown(base.path()) + " has no safetensors weights, so it cannot be a base"
                                      : base.failures()[0]);
}

void BaseFinder::open_for(TensorFile& file, const Segment& segment) {
  file.open_neighbour(segment);
  if (!segment.base_tensor || file.surroundings.base_tensors.contains(segment.stored_offset)) return;
  if (first_delta_.empty()) first_delta_ = file.file.name();
  if (chain_.size() == kMaxChainRead)
    throw Error(fmt::format("{} is past the limit of {} deltas in a chain", file.file.name(), kMaxChainRead));
  chain_.push_back(&segment);
  const auto failure = failure_of(
      [&] { file.surroundings.base_tensors.emplace(segment.stored_offset, Search(*this, file, segment).run()); });
  chain_.pop_back();
  if (failure) throw Error(*failure);
}

void BaseFinder::open_for(const FoundTensor& tensor) {
  if (!tensor.is_blob()) return;
  const Segment& segment = tensor.file->data_segment(*tensor.header);
  const std::pair key(tensor.file, &segment);
  if (!failures_.contains(key)) {
    const auto failure = failure_of([&] { open_for(*tensor.file, segment); });
    if (!failure) return;
    failures_.emplace(key, *failure);
  }
  throw Error(failures_[key]);
}

// NOLINTEND(misc-no-recursion)

void BaseFinder::open_for(TensorFile& file) {
  if (!file.index) return;
  probes_left_ = kProbes;
  std::optional<std::string> first_failure;
  for (const Segment& segment : file.index->segments) {
    const auto failure = failure_of([&] { open_for(file, segment); });
    if (!first_failure) first_failure = failure;
  }
  if (first_failure) throw Error(*first_failure);
}

void BaseFinder::require_all_used() const {
  if (first_delta_.empty()) return;
  for (const fs::path& path : given_) {
    const auto deltas = fits_.find(by_path_.at(path));
    if (deltas == fits_.end() || std::ranges::none_of(deltas->second, [](const auto& delta) { return delta.second; }))
      throw Error(fmt::format("{} is not the base that {} was packed against", shown(path), first_delta_));
  }
}

}  // namespace welter::storage
