// The base of a delta that is being packed: which of its tensors to use, and whether it is safe to depend on them.
#pragma once

#include "storage/read/original.hpp"

namespace welter::storage {

class NewDelta {
 public:
  /// Throws if the base reaches into `source` by any link: the delta would need what it is meant to replace.
  /// `replaced` are further files that it must not need.
  NewDelta(const Bases& bases, const Original& source, const std::vector<fs::path>& replaced);

  [[nodiscard]] const Base& base() const { return base_; }

  /// The base's tensor for one of the file at `path`, ready to be read. Throws if that tensor needs a file which the
  /// delta must not need, or lies at the end of too long a chain.
  std::optional<FoundTensor> match(const HeaderTensor& tensor, const std::string& path);

  /// Throws if something has written to a file of the base that was matched.
  void require_unchanged() const;

 private:
  void refuse_source(const InputFile& file) const;
  void need(const InputFile& file);

  BaseFinder finder_;
  const Base& base_;
  fs::path source_;
  std::set<FileId> source_files_;
  std::set<fs::path> replaced_;
  std::set<const InputFile*> needed_;
};

}  // namespace welter::storage
