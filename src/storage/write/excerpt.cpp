#include "storage/write/excerpt.hpp"

#include "base/host_device.hpp"
#include "base/text.hpp"
#include "storage/format/blob.hpp"
#include "storage/write/file_packer.hpp"

namespace welter::storage {

Excerpt::Excerpt(TensorFile file) : file_(std::make_shared<TensorFile>(std::move(file))) {
  for (const HeaderTensor& tensor : file_->header.tensors) {
    tensors_.push_back({tensor.name, tensor.type,
                        [&opened = *file_, &tensor] { return opened.pieces(tensor, 0, tensor.end - tensor.begin); },
                        &tensor});
  }
}

Excerpt Excerpt::of_blobs(InputFile file, std::vector<std::string>& lost_names) {
  const std::vector<std::byte> preamble = read_preamble(file);
  Excerpt excerpt({"", std::move(file), std::nullopt, parse_header(preamble, std::nullopt)});
  excerpt.tensors_.clear();
  std::map<std::string, StoredBlob> blobs;
  for (const HeaderTensor& tensor : excerpt.file_->header.tensors) {
    if (tensor.name == kIndexTensorName) continue;
    try {
      // A plain tensor fails here. Its checksums were in the index.
      StoredBlob blob(excerpt.file_->file, preamble.size() + tensor.begin, tensor.end - tensor.begin);
      if (const auto original = blob.info().duplicate_of; original && blobs.contains(*original))
        blob = blobs.at(*original);
      expect(holds_data(blob.info()), "its data is elsewhere");
      blobs.emplace(tensor.name, blob);
      excerpt.tensors_.push_back({tensor.name, blob.info().type, [blob] {
                                    std::vector<Piece> pieces;
                                    blob.list_pieces(0, blob.info().type.bytes(), 0, pieces);
                                    return pieces;
                                  }});
    } catch (const Damaged&) {
      lost_names.push_back(tensor.name);
    }
  }
  return excerpt;
}

void Excerpt::keep_only(const std::vector<std::string>& globs) {
  std::erase_if(tensors_, [&](const Tensor& tensor) { return !is_chosen(tensor.name, globs); });
}

void Excerpt::open_needs(BaseFinder& finder) {
  for (const Tensor& tensor : tensors_) finder.open_for(FoundTensor{file_, tensor.header});
}

void Excerpt::keep_intact(Work& work, std::vector<std::string>& lost_names) {
  std::erase_if(tensors_, [&](const Tensor& tensor) {
    const bool is_lost = failure_of([&] { decode(tensor, discard, work); }).has_value();
    if (is_lost) lost_names.push_back(tensor.name);
    return is_lost;
  });
}

std::vector<std::byte> Excerpt::preamble() const {
  const std::string& metadata = file_->header.metadata;
  std::string json = metadata.empty() ? "{" : R"({"__metadata__":)" + metadata;
  std::uint64_t end = 0;
  for (const Tensor& tensor : tensors_) {
    if (json.size() > 1) json += ',';
    append_entry({tensor.name, tensor.type, end, end + tensor.type.bytes()}, json);
    end += tensor.type.bytes();
  }
  json += '}';
  json.resize(round_up<std::size_t>(json.size(), kLengthBytes), ' ');
  std::vector<std::byte> bytes;
  ByteWriter out(bytes);
  out.write<std::uint64_t>(json.size());
  out.append(bytes_of(json));
  return bytes;
}

std::uint64_t Excerpt::bytes() const {
  std::uint64_t sum = preamble().size();
  for (const Tensor& tensor : tensors_) sum += tensor.type.bytes();
  return sum;
}

void Excerpt::decode(const Tensor& tensor, const Sink& sink, Work& work) const {
  naming_damage(file_->file.name(), [&] { decode_pieces(tensor.pieces(), tensor.type.bytes(), sink, work); });
}

void Excerpt::write(const Sink& sink, Work& work) const {
  const std::vector<std::byte> start = preamble();
  sink(0, start);
  std::uint64_t end = start.size();
  for (const Tensor& tensor : tensors_) {
    decode(
        tensor, [&](std::uint64_t offset, Bytes bytes) { sink(end + offset, bytes); }, work);
    end += tensor.type.bytes();
  }
}

}  // namespace welter::storage
