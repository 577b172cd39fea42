#include "bundle/tensor_file.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "bundle/packed_file.hpp"
#include "bundle/text.hpp"
#include "bundle/walk.hpp"

namespace welter::bundle {
namespace {

/// The files under `prefix` in a bundle.
std::vector<TensorFile> open_in_bundle(const fs::path& root, const std::string& prefix) {
  const StoredBundle stored(root);
  std::vector<TensorFile> files;
  for (const Entry& entry : stored.entries()) {
    if (entry.storage == Storage::opaque && stored.is_single_file()) {
      throw Error(shown(root) + " has no tensors: it was not a readable safetensors file when it was packed");
    }
    if (entry.storage != Storage::tensors || !entry.path.starts_with(prefix)) continue;
    files.push_back(TensorFile::of_packed(stored, entry));
    files.back().path.erase(0, prefix.size());
  }
  return files;
}

/// A folder with packed files but no manifest may be one component of a bundle, as in a diffusers model.
std::vector<TensorFile> open_component(const fs::path& folder) {
  const fs::path component = fs::canonical(folder);
  for (fs::path root = component.parent_path(); root != root.root_path(); root = root.parent_path()) {
    if (!is_bundle_folder(root)) continue;
    std::vector<TensorFile> files = open_in_bundle(root, component.lexically_relative(root).native() + '/');
    if (!files.empty()) return files;
    break;
  }
  throw Error(
      fmt::format("{} is incomplete: it has packed files, but its {} is missing", shown(folder), kManifestName));
}

Header original_header(const Index& index) {
  Header header;
  try {
    header = parse_header(index.original_preamble, index.original_data_bytes());
  } catch (const NotSafetensors& cause) {
    throw codec::Damaged(cause.what());
  }
  for (const HeaderTensor& tensor : header.tensors) {
    if (tensor.begin == tensor.end) continue;
    const Segment& segment = index.segment_at(tensor.begin);
    codec::expect(segment.kind == Segment::Kind::plain
                      ? tensor.end <= segment.original_offset + segment.original_bytes
                      : tensor.begin == segment.original_offset && tensor.end - tensor.begin == segment.original_bytes,
                  "its index and its header disagree");
  }
  return header;
}

}  // namespace

TensorFile TensorFile::of_packed(const StoredBundle& stored, const Entry& entry) {
  InputFile input = stored.open(entry);
  return naming_damage(input.name(), [&] {
    TensorFile opened = {entry.path, std::move(input), std::nullopt, {}};
    opened.header = original_header(opened.index.emplace(read_entry_index(opened.file, entry)));
    return opened;
  });
}

TensorFile TensorFile::of_unpacked(std::string path, InputFile file) {
  const std::vector<std::byte> preamble = read_preamble(file);
  Header header = parse_header(preamble, file.size() - preamble.size());
  return {std::move(path), std::move(file), std::nullopt, std::move(header), preamble.size()};
}

std::vector<Piece> TensorFile::pieces(const HeaderTensor& tensor, std::uint64_t first, std::uint64_t end) const {
  std::vector<Piece> pieces;
  if (first == end) return pieces;
  if (index) {
    const Segment& segment = index->segment_at(tensor.begin);
    const std::uint64_t start = tensor.begin - segment.original_offset;
    list_pieces(file, *index, segment, start + first, start + end, 0, pieces);
    return pieces;
  }
  for (std::uint64_t at = first; at < end; at += codec::kChunkBytes) {
    const auto bytes = static_cast<std::uint32_t>(std::min<std::uint64_t>(codec::kChunkBytes, end - at));
    pieces.push_back(
        {codec::Codec::raw, bytes, bytes, data_offset + tensor.begin + at, static_cast<std::int64_t>(at - first)});
  }
  return pieces;
}

void TensorFile::verify_plain_segments(Work& work) const {
  if (!index) return;
  std::vector<Piece> pieces;
  for (const Segment& segment : index->segments) {
    if (segment.kind == Segment::Kind::plain) list_pieces(file, *index, segment, 0, segment.original_bytes, 0, pieces);
  }
  decode_pieces(file, pieces, discard, work);
}

TensorEntry describe_tensor(const std::string& path, const HeaderTensor& tensor, const Index* index) {
  TensorEntry entry = {tensor.name, path, tensor.type, tensor.end - tensor.begin};
  if (index == nullptr || entry.stored_bytes == 0) return entry;
  const Segment& segment = index->segment_at(tensor.begin);
  entry.is_blob = segment.kind != Segment::Kind::plain;
  if (entry.is_blob) entry.stored_bytes = segment.stored_bytes;
  return entry;
}

std::vector<TensorFile> open_tensor_files(const fs::path& path) {
  const bool is_single_file = !is_folder(path);
  if (!is_single_file && is_bundle_folder(path)) return open_in_bundle(path, "");
  std::vector<TensorFile> files;
  for (const Entry& entry : is_single_file ? Manifest{{path.filename()}} : list_folder(path)) {
    if (!is_single_file && (entry.storage == Storage::folder || !entry.path.ends_with(".safetensors"))) continue;
    InputFile file(is_single_file ? path : path / entry.path);
    if (looks_packed(file)) return is_single_file ? open_in_bundle(path, "") : open_component(path);
    const std::string name = file.name();
    try {
      files.push_back(TensorFile::of_unpacked(entry.path, std::move(file)));
    } catch (const NotSafetensors& cause) {
      throw Error(fmt::format("{} cannot be read as safetensors: {}", name, cause.what()));
    }
  }
  return files;
}

}  // namespace welter::bundle
