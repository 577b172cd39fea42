// The Hugging Face Hub's cache on this machine. Nothing here uses the network.
#pragma once

#include <optional>

#include "base/file.hpp"

namespace welter::storage {

/// Where the Hub's client keeps its cache, by the environment.
fs::path hub_cache();

/// A revision in some cache, or a file or folder in one.
struct HubSnapshot {
  fs::path cache;
  std::string name;  ///< `owner/name@commit`, then any path inside the repository.

  /// From an absolute path.
  static std::optional<HubSnapshot> around(const fs::path& path);
  [[nodiscard]] fs::path path() const;
};

/// Whether a real path is a file that a cache's snapshots link to.
bool is_hub_blob(const fs::path& path);
bool is_in_hub_snapshot(const fs::path& path);

}  // namespace welter::storage
