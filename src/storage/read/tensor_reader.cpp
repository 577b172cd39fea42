// Decoding stored tensors on either kind of device.
#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/text.hpp"
#include "storage/cuda/piece_decoder.hpp"
#include "storage/read/base.hpp"
#include "storage/read/open_tensors.hpp"
#include "welter/bundle.hpp"

namespace welter {

struct TensorReader::State {
  static constexpr std::size_t kAmbiguous = -1;
  struct Place {
    const storage::TensorFile* file;
    const storage::HeaderTensor* tensor;
  };

  std::vector<storage::TensorFile> files;
  std::vector<std::string> omissions;
  std::vector<TensorEntry> entries;
  std::vector<Place> places;
  std::unordered_map<std::string_view, std::size_t> by_name;
  storage::PieceDecoder decoder;

  [[nodiscard]] const TensorEntry& entry(std::size_t tensor) const {
    if (tensor >= entries.size())
      throw Error(fmt::format("there is no tensor {}: there are {}", tensor, entries.size()));
    return entries[tensor];
  }

  void read(std::size_t tensor, std::uint64_t first, std::uint64_t bytes, std::span<std::byte> out,
            const Queue& queue) {
    storage::require_size(out, bytes);
    const Place place = places[tensor];
    const InputFile& file = place.file->file;
    naming_damage(in_quotes(place.tensor->name) + " in " + file.name(),
                  [&] { decoder.decode(place.file->pieces(*place.tensor, first, first + bytes), out, queue); });
  }
};

TensorReader::TensorReader(std::unique_ptr<State> state) : state_(std::move(state)) {}

TensorReader::TensorReader(const std::filesystem::path& path, const Bases& bases) : TensorReader(of_all({&path, 1})) {
  open_bases(bases);
}

TensorReader TensorReader::of_all(std::span<const std::filesystem::path> paths) {
  auto state = std::make_unique<State>();
  storage::TensorFiles opened = storage::open_tensor_files(paths);
  state->files = std::move(opened.files);
  state->omissions = std::move(opened.omissions);
  for (const storage::TensorFile& file : state->files) {
    for (const storage::HeaderTensor& tensor : file.header.tensors) {
      const auto [named, is_new] = state->by_name.try_emplace(tensor.name, state->entries.size());
      if (!is_new) named->second = State::kAmbiguous;
      state->entries.push_back(describe_tensor(file.path, tensor, file.index ? &*file.index : nullptr));
      state->entries.back().path = file.found_under;
      state->places.push_back({&file, &tensor});
    }
  }
  return TensorReader(std::move(state));
}

void TensorReader::open_bases(const Bases& bases) {
  storage::BaseFinder finder(bases);
  for (storage::TensorFile& file : state_->files) {
    file.surroundings.base_tensors.clear();  // An earlier call may have failed halfway.
    finder.open_for(file);
  }
  finder.require_all_used();
}

TensorReader::TensorReader(TensorReader&&) noexcept = default;
TensorReader& TensorReader::operator=(TensorReader&&) noexcept = default;
TensorReader::~TensorReader() = default;

const std::vector<TensorEntry>& TensorReader::tensors() const { return state_->entries; }

const std::vector<std::string>& TensorReader::omissions() const { return state_->omissions; }

std::vector<std::filesystem::path> TensorReader::needed_files() const {
  std::set<std::filesystem::path> paths;
  for (const storage::TensorFile& file : state_->files) {
    if (!file.index) continue;
    for (const storage::Segment& segment : file.index->segments) {
      if (segment.kind == storage::Segment::Kind::shared) paths.insert(file.root / segment.place.path);
    }
  }
  return {paths.begin(), paths.end()};
}

std::size_t TensorReader::find(std::string_view name) const {
  const auto found = state_->by_name.find(name);
  if (found == state_->by_name.end()) throw Error("no tensor is named " + in_quotes(name));
  if (found->second == State::kAmbiguous) {
    throw Error("several files have a tensor named " + in_quotes(name) + ": open one file or component");
  }
  return found->second;
}

void TensorReader::read(std::size_t tensor, std::span<std::byte> out, const Queue& queue) const {
  state_->read(tensor, 0, state_->entry(tensor).type.bytes(), out, queue);
}

void TensorReader::read_rows(std::size_t tensor, std::uint64_t first_row, std::uint64_t row_count,
                             std::span<std::byte> out, const Queue& queue) const {
  const TensorEntry& entry = state_->entry(tensor);
  const std::vector<std::uint64_t>& shape = entry.type.shape;
  if (shape.empty() || first_row > shape[0] || row_count > shape[0] - first_row) {
    throw Error(fmt::format("{} does not have {} rows from row {} on", in_quotes(entry.name), row_count, first_row));
  }
  const std::uint64_t row_bytes = shape[0] == 0 ? 0 : entry.type.bytes() / shape[0];
  if (row_bytes * shape[0] != entry.type.bytes())
    throw Error("the rows of " + in_quotes(entry.name) + " are not whole bytes");
  state_->read(tensor, first_row * row_bytes, row_count * row_bytes, out, queue);
}

void TensorReader::read_together(std::span<const std::size_t> tensors, std::span<std::byte> out,
                                 const Queue& queue) const {
  std::vector<std::uint64_t> starts = {0};
  for (const std::size_t tensor : tensors) starts.push_back(starts.back() + state_->entry(tensor).type.bytes());
  storage::require_size(out, starts.back());
  const auto read_alone = [&](std::size_t at) {
    read(tensors[at], out.subspan(starts[at], starts[at + 1] - starts[at]), queue);
  };
  try {
    std::vector<storage::Piece> all;
    for (std::size_t at = 0; at < tensors.size(); ++at) {
      const State::Place place = state_->places[tensors[at]];
      const std::uint64_t bytes = starts[at + 1] - starts[at];
      std::vector<storage::Piece> pieces = place.file->pieces(*place.tensor, 0, bytes);
      const auto is_inside = [&](const storage::Piece& piece) {
        return storage::Overlap(piece, bytes).bytes == piece.original_bytes;
      };
      if (!std::ranges::all_of(pieces, is_inside)) {  // The rest of such a piece would land on its neighbours.
        read_alone(at);
        continue;
      }
      for (storage::Piece& piece : pieces) piece.output_offset += static_cast<std::int64_t>(starts[at]);
      all.insert(all.end(), pieces.begin(), pieces.end());
    }
    state_->decoder.decode(all, out, queue);
  } catch (const Damaged&) {
    for (std::size_t at = 0; at < tensors.size(); ++at) read_alone(at);  // The damaged one throws under its name.
  }
}

}  // namespace welter
