// Turning one file into a packed file.
#pragma once

#include <map>

#include "base/work.hpp"
#include "storage/read/packed_file.hpp"
#include "storage/write/blob_writer.hpp"
#include "storage/write/shared_tensors.hpp"

namespace welter::storage {

/// Whether a tensor's whole name matches one of the globs, or there are none.
bool is_chosen(const std::string& name, const std::vector<std::string>& globs);

/// What a file will become, decided before anything is written.
class FilePacker {
 public:
  /// Tensor by tensor. Throws `NotSafetensors`.
  static FilePacker of_tensors(const Source& source, const std::vector<std::string>& only, Work& work);
  /// Array by array, where it can tell them.
  static FilePacker of_opaque_bytes(const Source& source, Work& work);

  // Each of these may be called once, in this order, before `write`.

  /// For a file of a folder, at this path in its manifest.
  void set_path(const std::string& path) { index_.path = path; }
  /// Stores no tensor that an earlier file has, and offers its own to later ones.
  void share(SharedTensors& shared, Work& work);
  /// Tries differences from the tensor that `match` gives for each of its own. `places` are as in `BaseName`.
  void use_base(const std::function<std::optional<FoundTensor>(const HeaderTensor&)>& match,
                std::vector<std::string> places);

  Index write(const Sink& sink, Work& work) &&;

 private:
  explicit FilePacker(const Source& source);

  void plan_parts(const std::vector<std::string>& only);
  void find_duplicates(Work& work);
  void list_segments();
  void add_opaque_part(std::uint64_t end);
  void reserve_header();
  void copy_plain_segment(Segment& segment, const Sink& sink, Work& work) const;

  enum class Sizes { written, largest };
  /// The stored header's JSON; or, before anything is written, a text that it cannot be longer than.
  [[nodiscard]] std::string stored_header(Sizes sizes) const;

  const Source& source_;
  Header header_;
  Index index_;
  std::vector<Part> parts_;                       ///< One for each tensor.
  std::map<std::size_t, std::size_t> originals_;  ///< For each duplicate, the part that it repeats.
  std::map<std::size_t, Segment> shared_parts_;   ///< For each that is stored in another file, its segment's fields.
  SharedTensors* shared_ = nullptr;
  std::vector<std::string> base_places_;
};

}  // namespace welter::storage
