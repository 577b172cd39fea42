#include "storage/read/tensor_file.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.hpp"
#include "storage/codec/dispatch.hpp"

namespace welter::storage {
namespace {

Header original_header(const Index& index) {
  if (index.is_opaque()) return {};
  Header header;
  try {
    header = parse_header(index.original_preamble, index.original_data_bytes());
  } catch (const NotSafetensors& cause) {
    throw Damaged(cause.what());
  }
  for (const HeaderTensor& tensor : header.tensors) {
    if (tensor.begin == tensor.end) continue;
    const Segment& segment = index.segment_at(tensor.begin);
    expect(segment.kind == Segment::Kind::plain
               ? tensor.end <= segment.original_offset + segment.original_bytes
               : tensor.begin == segment.original_offset && tensor.end - tensor.begin == segment.original_bytes,
           "its index and its header disagree");
  }
  return header;
}

}  // namespace

TensorFile TensorFile::open(const fs::path& file, std::string path) {
  InputFile input(file);
  const std::string name = input.name();
  try {
    if (!looks_packed(input)) return of_unpacked(std::move(path), std::move(input));
  } catch (const NotSafetensors& cause) {
    throw Error(fmt::format("{} cannot be read as safetensors: {}", name, cause.what()));
  }
  Index index = naming_damage(name, [&] { return read_index(input); });
  return of_index(std::move(path), std::move(input), std::move(index), file);
}

TensorFile TensorFile::of_index(std::string path, InputFile file, Index index, const fs::path& origin) {
  Header original = naming_damage(file.name(), [&] { return original_header(index); });
  TensorFile opened = {std::move(path), std::move(file), std::nullopt, std::move(original)};
  opened.root = root_of(index, origin);
  opened.base_places = places_of_base(index, origin);
  opened.index = std::move(index);
  for (const HeaderTensor& tensor : opened.header.tensors) {
    if (tensor.begin == tensor.end) continue;
    if (const Segment& segment = opened.data_segment(tensor); segment.base_tensor)
      opened.delta_tensors.emplace(segment.stored_offset, &tensor - opened.header.tensors.data());
  }
  return opened;
}

TensorFile TensorFile::of_unpacked(std::string path, InputFile file) {
  const std::vector<std::byte> preamble = read_preamble(file);
  Header header = parse_header(preamble, file.size() - preamble.size());
  return {std::move(path), std::move(file), std::nullopt, std::move(header), preamble.size()};
}

const Segment& TensorFile::data_segment(const HeaderTensor& tensor) const {
  return index.value().data_segment(index.value().segment_at(tensor.begin));
}

std::vector<const HeaderTensor*> TensorFile::tensors_of(const Segment& segment) const {
  std::vector<const HeaderTensor*> tensors;
  for (auto [next, end] = delta_tensors.equal_range(segment.stored_offset); next != end; ++next)
    tensors.push_back(&header.tensors[next->second]);
  return tensors;
}

void TensorFile::open_neighbour(const Segment& segment) {
  const std::string& other = segment.place.path;
  if (segment.kind != Segment::Kind::shared || surroundings.neighbours.contains(other)) return;
  if (!is_present(root / other))
    throw Error(fmt::format("{} shares tensors with {}, which is missing", file.name(), shown(root / other)));
  surroundings.neighbours.try_emplace(other, root / other);
}

// NOLINTBEGIN(misc-no-recursion): through bases, no deeper than kMaxChainRead.

std::vector<Piece> TensorFile::pieces(const HeaderTensor& tensor, std::uint64_t first, std::uint64_t end) const {
  if (!index || first == end) return chunks(tensor, first, end);
  const Segment& segment = index->segment_at(tensor.begin);
  const std::uint64_t start = tensor.begin - segment.original_offset;
  std::vector<Piece> pieces;
  packed().list_pieces(segment, start + first, start + end, 0, pieces);
  return pieces;
}

std::vector<Piece> TensorFile::chunks(const HeaderTensor& tensor, std::uint64_t first, std::uint64_t end) const {
  std::uint64_t offset = data_offset + tensor.begin;
  if (index && first < end) {
    const Segment& segment = index->segment_at(tensor.begin);
    if (segment.kind != Segment::Kind::plain) return pieces(tensor, first, end);
    offset = segment.stored_offset + tensor.begin - segment.original_offset;
  }
  std::vector<Piece> raw;
  for (std::uint64_t at = first; at < end; at += codec::kChunkBytes) {
    const auto bytes = static_cast<std::uint32_t>(std::min<std::uint64_t>(codec::kChunkBytes, end - at));
    raw.push_back({&file, codec::Codec::raw, bytes, bytes, offset + at, static_cast<std::int64_t>(at - first)});
  }
  return raw;
}

std::vector<Piece> FoundTensor::chunks(std::uint64_t first_chunk, std::uint64_t end_chunk) const {
  const auto start_of = [&](std::uint64_t chunk) { return std::min(chunk * codec::kChunkBytes, bytes()); };
  std::vector<Piece> pieces = naming_damage(
      file->file.name(), [&] { return file->chunks(*header, start_of(first_chunk), start_of(end_chunk)); });
  for (Piece& piece : pieces) piece.owner = Piece::Owner::base;
  return pieces;
}

// NOLINTEND(misc-no-recursion)

bool FoundTensor::is_blob() const {
  return file->index && bytes() > 0 && file->index->segment_at(header->begin).kind != Segment::Kind::plain;
}

const Segment* FoundTensor::chain_segment() const {
  return is_blob() && file->data_segment(*header).base_tensor ? &file->data_segment(*header) : nullptr;
}

const FoundTensor* FoundTensor::base() const {
  return chain_segment() != nullptr ? &file->surroundings.base_tensors.at(chain_segment()->stored_offset) : nullptr;
}

std::vector<std::uint64_t> FoundTensor::checksums(std::uint64_t count) const {
  std::vector<std::uint64_t> found;
  if (!is_blob()) {
    for (const Piece& piece : chunks(0, count)) found.push_back(codec::checksum(read_piece(piece)));
    return found;
  }
  const Segment& segment = file->data_segment(*header);
  file->open_neighbour(segment);
  const StoredBlob blob = file->packed().data_of(segment);
  for (const ChunkEntry& chunk : std::span(blob.chunks()).first(count)) found.push_back(chunk.checksums.original);
  return found;
}

void TensorFile::require_base_hash(Work& work) const {
  // Version 2 hashed its whole base, of which the rest is no longer required to be as it was.
  if (!index || index->seal.version < 3 || !index->base || !index->base->sha256) return;
  std::vector<Sha256> hashes;
  for (const Segment& segment : index->segments) {
    if (segment.kind != Segment::Kind::blob || !segment.base_tensor) continue;
    const std::vector<Piece> used = packed().base_chunks(segment, 0, chunk_count(segment.original_bytes));
    const std::size_t first = hashes.size();
    hashes.resize(first + used.size());
    work.for_each(used.size(), [&](std::size_t chunk) {
      hashes[first + chunk] = sha256_of(read_piece(used[chunk]));
      work.advance(0);
    });
  }
  if (sha256_of(hashes) == *index->base->sha256) return;
  throw Error(fmt::format("the base of {} is not the one that it was packed against: its SHA-256 is not {}",
                          file.name(), hexadecimal(*index->base->sha256)));
}

TensorEntry describe_tensor(const std::string& path, const HeaderTensor& tensor, const Index* index) {
  TensorEntry entry = {tensor.name, path, tensor.type, tensor.end - tensor.begin};
  if (index == nullptr || entry.stored_bytes == 0) return entry;
  const Segment& segment = index->segment_at(tensor.begin);
  entry.is_blob = segment.kind != Segment::Kind::plain;
  if (entry.is_blob) entry.stored_bytes = segment.stored_bytes;
  return entry;
}

}  // namespace welter::storage
