// Replacing several files as one change, such as the shards of a model. No file system does that in one step. So the
// steps are first written to a journal, and if the process is killed, whoever opens the folder next finishes them.
#pragma once

#include <span>

#include "base/file.hpp"

namespace welter::storage {

struct JournalStep {
  fs::path path;
  fs::path next{};  ///< The complete file that takes its place. Without one, the file is removed.
};

/// All paths lie under `root`, and are absolute. `scratch` is a free path on its volume. `on_committed` is called when
/// the journal is in place: from then on the new files must outlive this process, even if it fails.
void run_journal(const fs::path& root, const fs::path& scratch, std::span<const JournalStep> steps,
                 const std::function<void()>& on_committed);

/// Finishes the journal in this folder, if there is one.
void finish_journal_in(const fs::path& folder);

#pragma GCC visibility push(default)
/// The same for a folder or a file, and for every folder above it.
void finish_journals_around(const fs::path& path);
#pragma GCC visibility pop

}  // namespace welter::storage
