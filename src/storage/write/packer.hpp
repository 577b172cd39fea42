// Deciding how each file of a model is stored, and producing its bytes. The caller decides where they go.
#pragma once

#include <set>

#include "storage/read/original.hpp"
#include "storage/write/file_packer.hpp"
#include "storage/write/new_delta.hpp"

namespace welter::storage {

class Packer {
 public:
  enum class Mode {
    copy,      ///< The source stays, and may be a bundle itself.
    in_place,  ///< The source's files are replaced, and those that are packed already stay as they are.
    save,      ///< The source is a temporary folder, whose files are going to replace others in the destination.
  };

  struct Request {
    fs::path source;
    fs::path destination;
    PackOptions options;
    Mode mode = Mode::copy;
    std::string prefix{};              ///< Where the source lies in a larger bundle: empty, or ending in a slash.
    std::vector<fs::path> replaced{};  ///< When saving: the files that are going to be replaced or deleted.
  };

  /// Lists the source, opens the base, and refuses what can be seen from headers, before hours are spent on the rest.
  Packer(Request request, const CallOptions& call);

  [[nodiscard]] const Original& original() const { return original_; }
  [[nodiscard]] const Entries& entries() const { return entries_; }
  Work& work() { return work_; }

  /// The files that have bytes of their own, in the order that they must be added.
  std::vector<Entry*> files();

  /// Sets the entry's storage, and then has `create` run the function that writes the stored file and completes the
  /// entry. Returns a packed file's index.
  std::optional<Index> add(Entry& entry, const std::function<void(const Fill&)>& create);
  /// Takes a file that is packed already as it is.
  void adopt(Entry& entry, const TensorFile& file);
  /// Keeps a file, and the links to it, out of the bundle after all.
  void leave_out(const std::string& path, std::string_view reason);

  /// After the last file.
  void finish();
  [[nodiscard]] Report report(std::uint64_t manifest_bytes) const;

 private:
  void check_headers();
  std::optional<FilePacker> choose_packer(const Source& file, const Entry& entry);
  [[nodiscard]] bool is_bulk_data(const Entry& entry) const;
  std::vector<std::string> base_places_for(const Entry& entry);
  void note_packed(Entry& entry, const Index& index);

  Request request_;
  Original original_;
  Entries entries_;
  Work work_;
  std::optional<NewDelta> delta_;
  fs::path assumed_base_;  ///< Where the delta says that its base is, if it cannot say where it really is.
  SharedTensors shared_;
  std::multimap<std::string, std::string> other_names_;  ///< For a file that links lead to, their paths.
  std::set<fs::path> folders_with_tensors_;
  std::map<std::string, Sha256> base_hashes_;  ///< Of the files that became deltas.
  std::set<std::string> left_out_;
};

}  // namespace welter::storage
