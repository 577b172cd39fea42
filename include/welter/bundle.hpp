// Bundles: packing a model for storage, and getting every byte or any tensor back. See docs/reference/format.md.
//
// Every function throws `Error`, naming the file and the cause, on input that is missing, damaged or past a limit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "welter/call_options.hpp"
#include "welter/device.hpp"
#include "welter/error.hpp"

#pragma GCC visibility push(default)
namespace welter {

// ---- Whole models and files

/// Models or bundles that a delta was packed against: its base, that one's base, and so on. Any that is left out is
/// looked for where it was at packing, or in the Hub's cache on this machine. It is an error if a tensor that the delta
/// uses is in none of them, or if one that is given has no such tensor.
using Bases = std::vector<std::filesystem::path>;

struct FileReport {
  std::string path;     ///< Relative to the folder; for a single file, its name.
  std::string storage;  ///< "tensors", "opaque", "copied" or "edited"; or "linked", with sizes of 0.
  std::uint64_t original_bytes = 0;
  std::uint64_t stored_bytes = 0;
};

struct Report {
  std::vector<FileReport> files;
  std::uint64_t original_bytes = 0;
  std::uint64_t stored_bytes = 0;  ///< The whole bundle, its manifest included.
  double seconds = 0;
  std::vector<std::string> warnings;
  std::string base_sha256{};            ///< Of what a delta uses of its base, in hexadecimal; otherwise empty.
  std::vector<std::string> changes{};   ///< What `update` accepted.
  std::vector<std::string> losses{};    ///< What salvaging could not restore, and why.
  std::vector<std::string> left_out{};  ///< The source's files and folders that are not in the bundle.
};

struct PackOptions {
  /// If there are globs, just the tensors whose whole name matches one are compressed. It is an error if none does.
  std::vector<std::string> only{};
  /// Tensors are stored as differences from those of the first, wherever that is smaller.
  Bases bases{};
  /// The bases of a source that is a delta itself, if they have moved.
  Bases source_bases{};
  /// Stores a tensor that is in several files once. The later files then need the first.
  bool share = false;
  /// Where the bundle is going to be kept, if not at its destination. A delta stores the way from there to its base.
  std::filesystem::path final_path{};
};

/// Packs a model folder, or one file of any kind. Whatever is packed already is read as its original, so this also
/// flattens a delta, or moves it to another base. `destination` must not exist, and appears whole or not at all.
Report pack(const std::filesystem::path& source, const std::filesystem::path& destination, const CallOptions& call = {},
            const PackOptions& options = {});

/// Turns a folder or a file into its own bundle, with room on the disk for one more file. Each is replaced only once
/// its packed form has been read back, and none that is open for writing. However it is stopped, nothing is lost, and
/// the same call goes on from there. In a bundle it packs what is new. It refuses bases.
Report pack_in_place(const std::filesystem::path& path, const CallOptions& call = {}, const PackOptions& options = {});

struct UnpackOptions {
  Bases bases{};
  /// If there are globs: the files whose path matches one, and of other files the tensors whose name does.
  std::vector<std::string> only{};
  /// Restores what is intact and lists the rest in `Report::losses`, instead of throwing. The intact tensors of a
  /// damaged file go into a safetensors file whose name ends in `.salvaged`.
  bool salvage = false;
};

/// Restores every byte of a bundle, or of a folder or packed file in it. `destination` is as for `pack`.
Report unpack(const std::filesystem::path& bundle, const std::filesystem::path& destination,
              const CallOptions& call = {}, const UnpackOptions& options = {});

/// The reverse of `pack_in_place`, with the same guarantees.
Report unpack_in_place(const std::filesystem::path& bundle, const CallOptions& call = {}, const Bases& bases = {});

/// As `unpack`, for one file, whose bytes go to `write` in order, from any thread. Each has been checked by then, but
/// damage further on is found only when it is reached.
Report unpack_to_stream(const std::filesystem::path& bundle,
                        const std::function<void(std::span<const std::byte>)>& write, const CallOptions& call = {},
                        const UnpackOptions& options = {});

/// Decodes everything and checks every checksum, and a base's SHA-256; with `against`, also compares with the
/// original, byte for byte, and lists what packing left out of it. Returns only if all is well.
Report verify(const std::filesystem::path& bundle, const std::optional<std::filesystem::path>& against = {},
              const CallOptions& call = {}, const Bases& bases = {});

/// Accepts the side files that were edited, added or removed in a bundle's folder. Throws if any weights were,
/// unless their whole folder was deleted.
Report update(const std::filesystem::path& bundle, const CallOptions& call = {});

struct InspectOptions {
  Bases bases{};
  bool values = true;  ///< Whether to add what only the values tell. Without it, a bundle is not decoded.
  bool checks = true;  ///< Whether damage is an error. Without this and `values`, only headers are read.
};

/// Describes a bundle, or what packing a model would save, as JSON text (see docs/reference/cli.md). Writes nothing.
std::string inspect(const std::filesystem::path& path, const CallOptions& call = {},
                    const InspectOptions& options = {});

// ---- Tensors

/// A tensor as it was before packing.
struct TensorType {
  std::string dtype;  ///< As safetensors spells it: "BF16", "F8_E4M3" and so on.
  std::vector<std::uint64_t> shape;

  /// Throws on an unknown dtype, and on a size that overflows or is not whole bytes.
  [[nodiscard]] std::uint64_t bytes() const;
  bool operator==(const TensorType&) const = default;
};

struct TensorEntry {
  std::string name;
  std::string file;  ///< As `FileReport::path`.
  TensorType type;
  std::uint64_t stored_bytes = 0;
  bool is_blob = false;  ///< Otherwise the file holds it as it was.
  std::size_t path = 0;  ///< Which of the reader's paths it was found under.
};

/// Reads the tensors of a bundle, of one packed file, or of safetensors files that are not packed.
/// Its methods may be called from several threads at once.
class TensorReader {
 public:
  /// Reads and checks headers alone. In a folder it opens every safetensors file at any depth, and throws if a
  /// bundle lacks one. Files stored as opaque bytes have no tensors.
  explicit TensorReader(const std::filesystem::path& path, const Bases& bases = {});
  /// Several files or folders at once. Files that lie in a bundle are checked against its manifest.
  /// It lists a delta's tensors without its base, but reads them only after `open_bases`.
  static TensorReader of_all(std::span<const std::filesystem::path> paths);
  /// Finds the bases of deltas, and the files that hold shared tensors. Call it before any thread reads.
  void open_bases(const Bases& bases);
  TensorReader(TensorReader&&) noexcept;
  TensorReader& operator=(TensorReader&&) noexcept;
  ~TensorReader();

  /// The tensors, by file and then in the order of their data. The methods below take an index into this list.
  [[nodiscard]] const std::vector<TensorEntry>& tensors() const;

  /// Why some of a folder's weights are not among them, as sentences: a missing shard, or one that was not readable.
  [[nodiscard]] const std::vector<std::string>& omissions() const;

  /// The other files of their bundles that hold some of the tensors' data. They must be there for `open_bases`.
  [[nodiscard]] std::vector<std::filesystem::path> needed_files() const;

  /// Throws if no tensor has this name, or if several files have one.
  [[nodiscard]] std::size_t find(std::string_view name) const;

  /// Decodes a tensor into `out`, which is on the queue's device and has exactly the tensor's size. Checks the
  /// checksum of all that it reads. On a GPU it runs after the stream's earlier work, and waits for its own.
  void read(std::size_t tensor, std::span<std::byte> out, const Queue& queue = {}) const;

  /// The same for `row_count` indices of the first dimension, reading only the chunks that hold them.
  void read_rows(std::size_t tensor, std::uint64_t first_row, std::uint64_t row_count, std::span<std::byte> out,
                 const Queue& queue = {}) const;

  /// The same for several tensors, which lie end to end in `out`. Small ones decode far sooner so than one by one.
  void read_together(std::span<const std::size_t> tensors, std::span<std::byte> out, const Queue& queue = {}) const;

 private:
  struct State;
  explicit TensorReader(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

}  // namespace welter
#pragma GCC visibility pop
