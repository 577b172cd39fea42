// Which manifest describes a folder, and what it says once the files that are being changed are taken into account.
#pragma once

#include "storage/format/manifest.hpp"

namespace welter::storage {

/// The nearest folder with a manifest that is, or lies above, `folder`.
std::optional<fs::path> enclosing_bundle(const fs::path& folder);

/// A file or folder that a manifest above it lists.
struct BundlePart {
  fs::path root;
  std::string path;  ///< As in the manifest.
};

/// Nothing for a folder that has a manifest of its own.
std::optional<BundlePart> part_of_bundle(const fs::path& path);

/// The manifest in `root`. Files are changed in place one at a time, and the manifest last. So while that goes on, or
/// after it was stopped, the entries of the files that have changed are made from those files.
Manifest current_manifest(const fs::path& root);
/// Does that for one entry.
void catch_up(const fs::path& path, Entry& entry);

/// A manifest made from the files of a folder that has none, or a damaged one. Only packed files can be checked by it.
/// A damaged packed file gets the checksum `kUnknownChecksum`.
Manifest manifest_from_files(const fs::path& folder);
inline constexpr std::uint64_t kUnknownChecksum = 0;

/// Throws on a folder whose first packing in place has not ended.
void refuse_partly_packed(const fs::path& folder);

/// For a packed file at `path` in a folder that no manifest describes. Throws if that folder was a whole bundle, and so
/// lacks its manifest. A folder that was moved out of a bundle never had one.
void refuse_lost_manifest(const fs::path& folder, const std::string& path, const Index& index);

/// Whether a config's mark, in a folder that no manifest describes, was made for the packed file at `path` beside it.
/// Packing in place writes the manifest before any mark, so until then a mark is part of the original.
bool has_marked_config(const fs::path& folder, const std::string& path, const Index& index);

/// Makes `entry` that of a file that is stored as it is now, without reading it for a checksum. With `may_be_marked`, a
/// config's mark is found again, however the text has been laid out.
void describe_side_file(const Source& source, bool may_be_marked, Entry& entry);

}  // namespace welter::storage
