// The manifest of a bundle that is a folder: every file, with its size and checksum.
#pragma once

#include "base/work.hpp"
#include "storage/format/config.hpp"
#include "storage/format/index.hpp"
#include "welter/bundle.hpp"

namespace welter::storage {

inline constexpr std::string_view kManifestName = "welter.manifest";
inline constexpr std::string_view kManifestMagic = "\x89WELTERM";

/// These numbers are stored.
enum class Storage : std::uint8_t { folder, copied, edited, tensors, opaque, linked };
enum class Link : std::uint8_t { none, hard, symbolic };

struct Entry {
  std::string path;  ///< Relative, with `/` between its parts.
  Storage storage = Storage::copied;
  bool is_executable = false;
  std::uint64_t original_bytes = 0;
  std::uint64_t stored_bytes = 0;
  std::uint64_t checksum = 0;  ///< A packed file's is that of its index; another's is what `copy_file` returns.
  std::vector<Insertion> insertions{};
  /// What it is restored as. A link is stored as `linked`, unless it is a config, which may need a mark of its own.
  Link link = Link::none;
  std::string target{};  ///< For a link, the path of the file that it leads to, which is no link.
  /// Set in an entry that was made from a side file without reading it. It is never stored.
  bool lacks_checksum = false;

  [[nodiscard]] bool has_own_bytes() const { return storage != Storage::folder && storage != Storage::linked; }
  [[nodiscard]] bool is_packed() const { return storage == Storage::tensors || storage == Storage::opaque; }
  /// Takes the storage, sizes and checksum of a packed file.
  void describe(const Index& index);
  [[nodiscard]] FileReport report() const;
};

/// In order of path, so a folder comes before what is in it.
using Entries = std::vector<Entry>;

/// Null if there is none.
const Entry* find_entry(const Entries& entries, std::string_view path);
std::uint64_t total_original_bytes(const Entries& entries);

struct Manifest {
  Entries entries;
  std::optional<Sha256> base_sha256{};  ///< Only for files of version 2, which do not have it themselves.
};

/// The files, their totals with the manifest's own bytes, and the work's warnings and time so far. `base_hashes` are
/// those that its files name, in the order of their paths.
Report report_of(const Entries& entries, std::uint64_t manifest_bytes, std::span<const Sha256> base_hashes,
                 const Work& work);

/// Returns the bytes written.
std::uint64_t write_manifest(const Manifest& manifest, const Sink& sink);

/// No path that it returns can lead out of the folder.
Manifest read_manifest(const Source& source);

/// Gives `sink` the source's bytes, and returns a checksum of them.
std::uint64_t copy_file(const Source& source, const Sink& sink, Work& work);

/// Reads a packed file's index, and checks that it is the one that the manifest lists.
Index read_entry_index(const Source& source, const Entry& entry);

}  // namespace welter::storage
