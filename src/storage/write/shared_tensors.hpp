// Finding tensors that an earlier file of a folder has already stored.
#pragma once

#include <map>
#include <set>

#include "storage/format/blob.hpp"
#include "storage/format/index.hpp"

namespace welter::storage {

bool have_same_bytes(const Source& left, std::uint64_t left_offset, const Source& right, std::uint64_t right_offset,
                     std::uint64_t bytes, Work& work);

class SharedTensors {
 public:
  /// Gives the original of an earlier file.
  using Open = std::function<std::shared_ptr<const Source>(const std::string& path)>;

  /// Matches are compared with the earlier file, byte for byte. Without `open`, the caller must check the packed file
  /// against its original.
  explicit SharedTensors(Open open) : open_(std::move(open)) {}

  /// Offers a segment of the file at `path`, if it holds data and is large enough.
  void add(const std::string& path, std::uint64_t source_offset, const Segment& segment,
           std::span<const ChunkEntry> chunks);

  /// A shared segment for these bytes, without its sizes and checksum; or null.
  const Segment* find(const Source& source, std::uint64_t offset, std::uint64_t bytes, Work& work) const;

 private:
  /// A size, and a checksum.
  using Key = std::pair<std::uint64_t, std::uint64_t>;
  struct Stored {
    Segment segment;
    std::uint64_t source_offset;
  };

  Open open_;
  std::set<Key> first_chunks_;
  std::map<Key, Stored> by_all_chunks_;
};

}  // namespace welter::storage
