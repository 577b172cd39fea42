// Where a delta says that its base is.
#pragma once

#include "storage/format/index.hpp"

namespace welter::storage {

struct BasePlace {
  fs::path path;
  std::string hub_name{};  ///< Set if `path` is where a cache of the Hub has the base, or would have it.

  /// For messages and reports.
  [[nodiscard]] std::string name() const { return hub_name.empty() ? path.native() : hub_name; }
};

/// Where to look for the base of the packed file at `origin`, in order. Empty if it is no delta.
std::vector<BasePlace> places_of_base(const Index& index, const fs::path& origin);

/// What a packed file in `folder` stores to find `base`, which never includes an absolute path. Empty if the two have
/// no folder but the root in common, since the way from one to the other would spell out such a path.
std::vector<std::string> places_to_store(const fs::path& base, const fs::path& folder);

/// The folder of the bundle in which the file at `origin` was packed; or the file itself, if it was packed alone.
fs::path root_of(const Index& index, const fs::path& origin);

}  // namespace welter::storage
