// The original of a packed file, decoded wherever it is read.
#pragma once

#include <mutex>

#include "storage/read/tensor_file.hpp"

namespace welter::storage {

class UnpackedFile final : public Source {
 public:
  /// All that the file needs must be open before the first read.
  explicit UnpackedFile(std::shared_ptr<const TensorFile> file) : file_(std::move(file)) {}

  [[nodiscard]] std::string name() const override { return file_->file.name(); }
  [[nodiscard]] std::uint64_t size() const override { return file_->index.value().original_file_bytes(); }
  void read(std::uint64_t offset, MutableBytes out) const override;
  void require_unchanged() const override { file_->file.require_unchanged(); }

 private:
  /// A piece's bytes, and where in the original's data they start.
  struct Decoded {
    std::uint64_t offset;
    std::vector<std::byte> bytes;
  };

  /// Reads from one piece, and returns the bytes read. `offset` is in the data that follows the preamble.
  [[nodiscard]] std::uint64_t read_some(std::uint64_t offset, MutableBytes out) const;
  [[nodiscard]] Piece piece_at(std::uint64_t offset) const;

  std::shared_ptr<const TensorFile> file_;
  mutable std::mutex mutex_;
  /// Listing one chunk of a blob takes as long as listing all, so the pieces of the last few segments are kept.
  mutable std::map<const Segment*, std::vector<Piece>> listed_;
  /// A parser reads a few bytes at a time, so the last piece that was read in part is kept.
  mutable std::shared_ptr<const Decoded> last_;
};

}  // namespace welter::storage
