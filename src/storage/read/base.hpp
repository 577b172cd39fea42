// The model that a delta's differences are from. A delta needs only the tensors that it uses, and finds each by its
// name and its checksums, however the base is sharded or packed by then.
#pragma once

#include <map>
#include <set>

#include "storage/read/tensor_file.hpp"

namespace welter::storage {

/// The tensors of one safetensors file, or of all under a folder.
class Base {
 public:
  /// Reads headers alone, and passes over files that it cannot read.
  explicit Base(fs::path path);

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] const std::vector<std::shared_ptr<TensorFile>>& files() const { return files_; }
  /// Why files were passed over, as sentences.
  [[nodiscard]] const std::vector<std::string>& failures() const { return failures_; }

  /// The tensors with this one's name, dtype and rows, though perhaps not as many rows. The likeliest comes first: one
  /// with the very name, in the same `folder` of its model, and then the one nearest to the top.
  [[nodiscard]] std::vector<FoundTensor> like(const HeaderTensor& tensor, const fs::path& folder) const;

 private:
  void add_file(const fs::path& path, const std::string& name);

  fs::path path_;
  std::vector<std::shared_ptr<TensorFile>> files_;
  std::vector<std::string> failures_;
  std::multimap<std::string_view, FoundTensor> by_name_, by_shortened_name_;
};

/// Finds what the files of one call need besides themselves, and opens each base once.
class BaseFinder {
 public:
  explicit BaseFinder(Bases given) : given_(std::move(given)) {}

  /// The first that was given, for a new delta. Throws if it has no tensors.
  const Base& first();

  /// Opens the files that `file` shares tensors with, and finds the base's tensors that it uses, through any chain of
  /// deltas. It finds all that it can before it throws for the first that it cannot.
  void open_for(TensorFile& file);
  /// The same for one tensor.
  void open_for(const FoundTensor& tensor);

  /// Throws if a base was needed, and one that was given is the base of no file. A few equal tensors are not enough.
  void require_all_used() const;

 private:
  class Search;

  const Base& open(const fs::path& path);
  void open_for(TensorFile& file, const Segment& segment);

  Bases given_;
  std::map<fs::path, Base> bases_;           ///< By their real paths.
  std::map<fs::path, const Base*> by_path_;  ///< By each path under which they were looked for.
  /// For each base and each delta, by its file's name: whether that base had every tensor that it was asked for.
  std::map<const Base*, std::map<std::string, bool>> fits_;
  std::string first_delta_;

  std::vector<const Segment*> chain_;  ///< Those whose base tensor is being looked for.
  /// Why a tensor cannot be decoded, so that none is tried twice. The key keeps its file alive.
  std::map<std::pair<std::shared_ptr<TensorFile>, const Segment*>, std::string> failures_;
  std::map<const HeaderTensor*, std::uint64_t> first_checksums_;
  int probes_left_ = 0;
};

}  // namespace welter::storage
