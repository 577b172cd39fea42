#include "storage/cuda/piece_decoder.hpp"

#include <fmt/core.h>

#include "base/gpu.hpp"
#include "storage/cuda/stored_loader.hpp"

namespace welter::storage {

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

PieceDecoder::PieceDecoder() : idle_(IdleLoaders::shared()) {}

void PieceDecoder::decode(std::span<const Piece> pieces, MutableBytes out, const Queue& queue) {
  Work work({.threads = queue.threads});
  if (!queue.device.is_cuda()) return decode_pieces(pieces, out, work);
  require_supported(queue.device);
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

void require_size(MutableBytes out, std::uint64_t bytes) {
  if (out.size() != bytes) throw Error(fmt::format("the output must have {} bytes, not {}", bytes, out.size()));
}

}  // namespace welter::storage
