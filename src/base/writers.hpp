// Noticing that a program has a file open for writing. Replacing such a file would lose what it writes afterwards.
#pragma once

#include <optional>
#include <set>

#include "base/file.hpp"

namespace welter {

/// It sees the programs of this machine alone. It may keep what it learns, so make a new one for a fresh answer.
class Writers {
 public:
  bool have_open(const InputFile& file);

 private:
  std::optional<std::set<FileId>> written_;
};

}  // namespace welter
