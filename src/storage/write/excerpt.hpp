// A safetensors file with some of the tensors of a packed one.
#pragma once

#include "storage/read/base.hpp"

namespace welter::storage {

class Excerpt {
 public:
  /// Of all the tensors of a file that is sound enough to open.
  explicit Excerpt(TensorFile file);
  /// Of a file whose index is lost, as when it is cut off: the blobs that its stored header leads to. Throws if that
  /// is lost too.
  static Excerpt of_blobs(InputFile file, std::vector<std::string>& lost_names);

  /// Drops the tensors whose names match none of the globs.
  void keep_only(const std::vector<std::string>& globs);
  /// Opens what the remaining tensors need, and nothing that only the others do.
  void open_needs(BaseFinder& finder);
  /// Decodes every tensor, drops those that fail, and adds their names to `lost_names`.
  void keep_intact(Work& work, std::vector<std::string>& lost_names);

  [[nodiscard]] bool is_empty() const { return tensors_.empty(); }
  [[nodiscard]] std::uint64_t bytes() const;
  void write(const Sink& sink, Work& work) const;

 private:
  struct Tensor {
    std::string name;
    TensorType type;
    std::function<std::vector<Piece>()> pieces;
    const HeaderTensor* header = nullptr;
  };

  [[nodiscard]] std::vector<std::byte> preamble() const;
  void decode(const Tensor& tensor, const Sink& sink, Work& work) const;

  std::shared_ptr<TensorFile> file_;
  std::vector<Tensor> tensors_;
};

}  // namespace welter::storage
