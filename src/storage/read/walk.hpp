// Listing a model's files.
#pragma once

#include "storage/format/manifest.hpp"

namespace welter::storage {

/// While a folder has a file of this name, its files are being replaced, and its manifest may lag behind them.
inline constexpr std::string_view kInPlaceName = ".welter-in-place";

bool has_manifest(const fs::path& folder);

/// Whether a path in a model lies in what a tool keeps for itself, such as `.git` or `.cache`.
bool is_tools_own(std::string_view path);

/// A file or folder that does not go into a bundle.
struct LeftOut {
  std::string path;
  std::string_view reason;  ///< A clause that follows the path.
};

struct Listing {
  /// Every file and folder, as `copied` or `folder` entries with their sizes. Of the names of one file, all but one
  /// have `link` and `target`.
  Entries entries;
  std::vector<LeftOut> left_out{};
  std::vector<std::string> outside_links{};  ///< The entries that are symbolic links to files outside.
};

enum class Reach {
  /// All that a copy of the folder needs.
  for_copy,
  /// Only what may be changed in its name: not the bundles below it, nor the folders that it links to.
  own_files,
};

/// Leaves out tools' folders, secrets, and what lies behind a link that leaves the folder, unless that is weights or
/// a file in the Hub's cache. Throws on a link to weights that dangles, and on a loop.
Listing list_folder(const fs::path& folder, Reach reach);

/// The weights and shard indexes under a folder, through any link, for reading. Passes over what it cannot list.
Entries list_weights(const fs::path& folder);

}  // namespace welter::storage
