// Decoding stored tensors on either kind of device.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "bundle/base.hpp"
#include "bundle/open_tensors.hpp"
#include "bundle/text.hpp"
#include "cuda/stored_loader.hpp"
#include "weights/cuda/backend.hpp"
#include "weights/matrix/backend.hpp"
#include "welter/bundle.hpp"

namespace welter {
namespace {

/// The staging buffers that no read is using, by GPU. All open readers share them, since some libraries keep a reader
/// for each shard.
class IdleLoaders {
 public:
  using Loader = std::unique_ptr<cuda::StoredLoader>;

  static std::shared_ptr<IdleLoaders> shared() {
    static std::mutex mutex;
    static std::weak_ptr<IdleLoaders> known;
    const std::scoped_lock lock(mutex);
    std::shared_ptr<IdleLoaders> loaders = known.lock();
    if (!loaders) known = loaders = std::make_shared<IdleLoaders>();
    return loaders;
  }

  /// Null if there is none.
  Loader take(int gpu) {
    const std::scoped_lock lock(mutex_);
    const auto idle = loaders_.extract(gpu);
    return idle ? std::move(idle.mapped()) : nullptr;
  }
  void give(int gpu, Loader loader) {
    const std::scoped_lock lock(mutex_);
    loaders_.emplace(gpu, std::move(loader));
  }

 private:
  std::mutex mutex_;
  std::multimap<int, Loader> loaders_;
};

/// Serves each GPU one tensor at a time, which bounds the staging memory.
class PieceDecoder {
 public:
  void decode(std::span<const bundle::Piece> pieces, std::span<std::byte> out, const Queue& queue) {
    bundle::Work work({.threads = queue.threads});
    if (!queue.device.is_cuda()) return decode_pieces(pieces, out, work);
    backend_for(queue.device);  // Throws unless that is a GPU that Welter runs on.
    if constexpr (cuda::kBuilt) {
      const int gpu = queue.device.cuda_index;
      std::unique_lock listing(mutex_);
      std::mutex& turn = turns_[gpu];
      listing.unlock();
      const std::scoped_lock loading(turn);
      IdleLoaders::Loader loader = idle_->take(gpu);
      if (!loader) loader = cuda::make_stored_loader(queue.device);
      loader->load(pieces, out, queue, work);
      idle_->give(gpu, std::move(loader));
    }
  }

 private:
  std::shared_ptr<IdleLoaders> idle_ = IdleLoaders::shared();
  std::mutex mutex_;
  std::map<int, std::mutex> turns_;
};

void require_size(std::span<std::byte> out, std::uint64_t bytes) {
  if (out.size() != bytes) throw Error(fmt::format("the output must have {} bytes, not {}", bytes, out.size()));
}

}  // namespace

struct TensorReader::State {
  static constexpr std::size_t kAmbiguous = -1;
  struct Place {
    const bundle::TensorFile* file;
    const bundle::HeaderTensor* tensor;
  };

  std::vector<bundle::TensorFile> files;
  std::vector<std::string> omissions;
  std::vector<TensorEntry> entries;
  std::vector<Place> places;
  std::unordered_map<std::string_view, std::size_t> by_name;
  PieceDecoder decoder;

  [[nodiscard]] const TensorEntry& entry(std::size_t tensor) const {
    if (tensor >= entries.size())
      throw Error(fmt::format("there is no tensor {}: there are {}", tensor, entries.size()));
    return entries[tensor];
  }

  void read(std::size_t tensor, std::uint64_t first, std::uint64_t bytes, std::span<std::byte> out,
            const Queue& queue) {
    require_size(out, bytes);
    const Place place = places[tensor];
    const bundle::InputFile& file = place.file->file;
    bundle::naming_damage(bundle::in_quotes(place.tensor->name) + " in " + file.name(),
                          [&] { decoder.decode(place.file->pieces(*place.tensor, first, first + bytes), out, queue); });
  }
};

TensorReader::TensorReader(std::unique_ptr<State> state) : state_(std::move(state)) {}

TensorReader::TensorReader(const std::filesystem::path& path, const Bases& bases) : TensorReader(of_all({&path, 1})) {
  open_bases(bases);
}

TensorReader TensorReader::of_all(std::span<const std::filesystem::path> paths) {
  auto state = std::make_unique<State>();
  bundle::TensorFiles opened = bundle::open_tensor_files(paths);
  state->files = std::move(opened.files);
  state->omissions = std::move(opened.omissions);
  for (const bundle::TensorFile& file : state->files) {
    for (const bundle::HeaderTensor& tensor : file.header.tensors) {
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
  bundle::BaseFinder finder(bases);
  for (bundle::TensorFile& file : state_->files) {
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
  for (const bundle::TensorFile& file : state_->files) {
    if (!file.index) continue;
    for (const bundle::Segment& segment : file.index->segments) {
      if (segment.kind == bundle::Segment::Kind::shared) paths.insert(file.root / segment.place.path);
    }
  }
  return {paths.begin(), paths.end()};
}

std::string TensorReader::metadata() const { return state_->files.empty() ? "" : state_->files[0].header.metadata; }

std::size_t TensorReader::find(std::string_view name) const {
  const auto found = state_->by_name.find(name);
  if (found == state_->by_name.end()) throw Error("no tensor is named " + bundle::in_quotes(name));
  if (found->second == State::kAmbiguous) {
    throw Error("several files have a tensor named " + bundle::in_quotes(name) + ": open one file or component");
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
    throw Error(
        fmt::format("{} does not have {} rows from row {} on", bundle::in_quotes(entry.name), row_count, first_row));
  }
  const std::uint64_t row_bytes = shape[0] == 0 ? 0 : entry.type.bytes() / shape[0];
  if (row_bytes * shape[0] != entry.type.bytes())
    throw Error("the rows of " + bundle::in_quotes(entry.name) + " are not whole bytes");
  state_->read(tensor, first_row * row_bytes, row_count * row_bytes, out, queue);
}

void TensorReader::read_together(std::span<const std::size_t> tensors, std::span<std::byte> out,
                                 const Queue& queue) const {
  std::vector<std::uint64_t> starts = {0};
  for (const std::size_t tensor : tensors) starts.push_back(starts.back() + state_->entry(tensor).type.bytes());
  require_size(out, starts.back());
  const auto read_alone = [&](std::size_t at) {
    read(tensors[at], out.subspan(starts[at], starts[at + 1] - starts[at]), queue);
  };
  try {
    std::vector<bundle::Piece> all;
    for (std::size_t at = 0; at < tensors.size(); ++at) {
      const State::Place place = state_->places[tensors[at]];
      const std::uint64_t bytes = starts[at + 1] - starts[at];
      std::vector<bundle::Piece> pieces = place.file->pieces(*place.tensor, 0, bytes);
      const auto is_inside = [&](const bundle::Piece& piece) {
        return bundle::Overlap(piece, bytes).bytes == piece.original_bytes;
      };
      if (!std::ranges::all_of(pieces, is_inside)) {  // The rest of such a piece would land on its neighbours.
        read_alone(at);
        continue;
      }
      for (bundle::Piece& piece : pieces) piece.output_offset += static_cast<std::int64_t>(starts[at]);
      all.insert(all.end(), pieces.begin(), pieces.end());
    }
    state_->decoder.decode(all, out, queue);
  } catch (const codec::Damaged&) {
    for (std::size_t at = 0; at < tensors.size(); ++at) read_alone(at);  // The damaged one throws under its name.
  }
}

void decode_blob(std::span<const std::byte> blob, std::span<std::byte> out, const Queue& queue) {
  const bundle::MemorySource source(blob, "the blob");
  bundle::naming_damage(source.name(), [&] {
    const bundle::StoredBlob stored(source, 0, blob.size());
    if (const auto& original = stored.info().duplicate_of) {
      throw Error("the blob holds no data: its tensor is a duplicate of " + bundle::in_quotes(*original));
    }
    if (const auto& file = stored.info().stored_in) {
      throw Error("the blob holds no data: its tensor is stored in " + bundle::in_quotes(*file));
    }
    if (std::ranges::any_of(stored.chunks(), codec::needs_base, &bundle::ChunkEntry::codec)) {
      throw Error("the blob holds differences from a base, which only a TensorReader finds");
    }
    require_size(out, stored.info().type.bytes());
    std::vector<bundle::Piece> pieces;
    stored.list_pieces(0, out.size(), 0, pieces);
    PieceDecoder().decode(pieces, out, queue);
  });
}

}  // namespace welter
