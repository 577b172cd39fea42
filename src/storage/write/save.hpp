// What `save_pretrained` needs: putting newly written files in the place of older ones.
#pragma once

#include "welter/bundle.hpp"

#pragma GCC visibility push(default)
namespace welter {

struct SaveOptions {
  std::vector<std::string> removed{};  ///< Files to delete, such as old shards, relative to the folder.
  bool pack = false;
  Bases bases{};  ///< As for `pack`.
};

/// Moves the files under `staged`, which a library has just written, to the same paths in `folder`, packed or as they
/// are. It amends any manifest that lists a file which it replaces, and touches no other file, except to make one stand
/// alone that shared tensors with a replaced one. Nothing in `folder` changes until all the new files are on its disk.
/// If the process is killed after that, the next call that opens the folder finishes the change.
Report save_files(const std::filesystem::path& staged, const std::filesystem::path& folder,
                  const CallOptions& call = {}, const SaveOptions& options = {});

}  // namespace welter
#pragma GCC visibility pop
