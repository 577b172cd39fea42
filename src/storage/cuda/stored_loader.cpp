#include "storage/cuda/stored_loader.hpp"

#include <algorithm>
#include <utility>

#include "base/cuda/runtime.hpp"
#include "storage/codec/delta_codec.hpp"
#include "storage/codec/float_codec.hpp"
#include "storage/cuda/stored_decode.hpp"

namespace welter::cuda {
namespace {

using storage::Piece;

constexpr std::size_t kBatchBytes = 32 * codec::kChunkBytes;
constexpr std::size_t kBatchesInFlight = 3;

/// Sizes go up in steps, since growing a buffer waits for the whole GPU.
std::size_t grown(std::size_t bytes) { return round_up(bytes, 4 * codec::kChunkBytes); }

void reserve(Buffer& buffer, std::size_t bytes, const Queue& queue) {
  if (buffer.size() >= bytes) return;
  buffer = {};
  buffer = Buffer::scratch(grown(bytes), queue);
}

class PinnedBuffer {
 public:
  std::byte* reserve(std::size_t bytes) {
    if (bytes > bytes_) {
      memory_.reset();
      bytes_ = 0;
      void* memory = nullptr;
      check(cudaMallocHost(&memory, grown(bytes)), "allocating pinned memory");
      memory_.reset(memory);
      bytes_ = grown(bytes);
    }
    return static_cast<std::byte*>(memory_.get());
  }

 private:
  Owned<void*, cudaFreeHost> memory_;
  std::size_t bytes_ = 0;
};

/// One step in decoding a piece: its own chunk, or one in its chain of bases.
struct Step {
  /// The kernels take whole float chunks, and whole difference chunks once their base is in the output. The host
  /// decodes the rest: zstd, ladders, and the ends of a range of rows.
  enum class Kind { floats, differences, host };

  Kind kind;
  std::size_t layer;  ///< How many steps of its piece come before it.
  const Piece* chunk;
  storage::Overlap overlap;
  std::size_t offset = 0;  ///< In pinned memory.

  [[nodiscard]] std::size_t bytes() const { return kind == Kind::host ? chunk->original_bytes : chunk->stored_bytes; }
};

/// In order of kind, and then of layer.
std::vector<Step> steps_for(std::span<const Piece> pieces, std::span<std::byte> out) {
  std::vector<Step> steps;
  for (const Piece& piece : pieces) {
    const storage::Overlap overlap(piece, out.size());
    const bool is_whole = overlap.bytes == piece.original_bytes &&
                          reinterpret_cast<std::uintptr_t>(&out[overlap.output_offset]) % sizeof(std::uint32_t) == 0;
    const std::size_t first = steps.size();
    const Piece* chunk = &piece;
    for (; is_whole && chunk->base && chunk->base->original_bytes == piece.original_bytes; chunk = chunk->base.get()) {
      if (chunk->codec == codec::Codec::differences) steps.push_back({Step::Kind::differences, 0, chunk, overlap});
    }
    steps.push_back(
        {is_whole && chunk->codec == codec::Codec::floats ? Step::Kind::floats : Step::Kind::host, 0, chunk, overlap});
    for (std::size_t at = first; at < steps.size(); ++at) steps[at].layer = steps.size() - 1 - at;
  }
  std::ranges::stable_sort(steps, {}, [](const Step& step) { return std::pair(step.kind, step.layer); });
  return steps;
}

/// The buffers and the stream of one batch in flight.
class Batch {
 public:
  explicit Batch(Device device) : device_(device), stream_(create_stream(cudaStreamNonBlocking)) {}

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }

  /// Reads the pieces and enqueues the rest. Its last batch must be finished.
  void start(std::span<const Piece> pieces, std::span<std::byte> out, Lender lend, Work& work) {
    // Pinned memory holds a flag for damage, the kernels' descriptions, their chunks, and then what the host decodes.
    // The device gets all but the last in one copy.
    std::vector<Step> steps = steps_for(pieces, out);
    float_chunks_ = std::ranges::count(steps, Step::Kind::floats, &Step::kind);
    kernel_chunks_ = float_chunks_ + std::ranges::count(steps, Step::Kind::differences, &Step::kind);
    std::size_t end = differences_offset() + (kernel_chunks_ - float_chunks_) * sizeof(StoredDifferences);
    for (Step& step : steps) step.offset = std::exchange(end, end + step.bytes());
    host_ = pinned_.reserve(end);
    is_damaged() = 0;

    work.for_each(steps.size(), [&](std::size_t at) {
      const Piece& chunk = *steps[at].chunk;
      const std::span room(host_ + steps[at].offset, steps[at].bytes());
      if (at >= kernel_chunks_) {
        storage::read_piece(chunk, room);
        return;
      }
      chunk.source->read(chunk.stored_offset, room);
      storage::check_stored(chunk, room);
      if (at < float_chunks_) {
        chunks()[at] = {codec::map_floats(room, chunk.original_bytes)};
      } else {
        differences()[at - float_chunks_] = {codec::map_differences(room, chunk.original_bytes)};
      }
    });

    const Queue queue = {.device = device_, .stream = stream(), .lend = lend};
    for (const Step& step : std::span(steps).subspan(kernel_chunks_)) {
      const storage::Overlap& overlap = step.overlap;
      copy_bytes({host_ + step.offset + overlap.piece_offset, overlap.bytes}, &out[overlap.output_offset], queue);
    }
    if (kernel_chunks_ > 0) launch_kernels(std::span(steps).first(kernel_chunks_), out, queue);
  }

  void finish() {
    if (host_ == nullptr) return;
    check(cudaEventRecord(finished_.get(), stream()), "marking the stream");
    check(cudaEventSynchronize(finished_.get()), "decoding stored weights");
    expect(std::exchange(is_damaged(), 0) == 0, "a stream does not end where it should");
    host_ = nullptr;
  }

  /// After a failure: makes sure that nothing still writes to the caller's memory.
  void abandon() noexcept {
    cudaStreamSynchronize(stream());
    host_ = nullptr;
  }

 private:
  static constexpr std::size_t kChunksOffset = sizeof(WideWord);

  [[nodiscard]] int& is_damaged() const { return *reinterpret_cast<int*>(host_); }
  [[nodiscard]] std::span<StoredChunk> chunks() const {
    return {reinterpret_cast<StoredChunk*>(host_ + kChunksOffset), kernel_chunks_};
  }

  [[nodiscard]] std::size_t differences_offset() const { return kChunksOffset + kernel_chunks_ * sizeof(StoredChunk); }
  [[nodiscard]] StoredDifferences* differences() const {
    return reinterpret_cast<StoredDifferences*>(host_ + differences_offset());
  }

  [[nodiscard]] std::size_t scratch_bytes_of(std::size_t at) const {
    return at < float_chunks_ ? scratch_offset(chunks()[at].map, 1 + codec::kMaxTailPlanes)
                              : scratch_bytes(differences()[at - float_chunks_].map);
  }

  void launch_kernels(std::span<const Step> steps, std::span<std::byte> out, const Queue& queue) {
    const std::size_t copied_bytes = steps.back().offset + steps.back().bytes();
    std::size_t scratch_start = round_up(copied_bytes, sizeof(WideWord));
    std::size_t device_bytes = scratch_start;
    for (std::size_t at = 0; at < steps.size(); ++at) device_bytes += scratch_bytes_of(at);
    reserve(memory_, device_bytes, queue);
    const auto* on_device = reinterpret_cast<const StoredDifferences*>(memory_.data() + differences_offset());
    for (std::size_t at = 0; at < steps.size(); ++at) {
      const auto place = [&](auto& chunk) {
        chunk.stored = memory_.as<std::uint8_t>() + steps[at].offset;
        chunk.scratch = memory_.as<std::uint8_t>() + std::exchange(scratch_start, scratch_start + scratch_bytes_of(at));
        chunk.out = reinterpret_cast<std::uint8_t*>(&out[steps[at].overlap.output_offset]);
      };
      if (at < float_chunks_) {
        place(chunks()[at]);
      } else {
        place(differences()[at - float_chunks_]);
        chunks()[at] = as_stream(differences()[at - float_chunks_], on_device + (at - float_chunks_));
      }
    }
    copy_bytes({host_, copied_bytes}, memory_.data(), queue);
    decode_stored_chunks(reinterpret_cast<const StoredChunk*>(memory_.data() + kChunksOffset), kernel_chunks_,
                         float_chunks_, memory_.as<int>(), queue);
    for (std::span left = steps.subspan(float_chunks_); !left.empty();) {
      const std::size_t count = std::ranges::count(left, left[0].layer, &Step::layer);
      apply_differences(std::exchange(on_device, on_device + count), count, memory_.as<int>(), queue);
      left = left.subspan(count);
    }
    copy_bytes(memory_.span().first(sizeof(int)), host_, queue);
  }

  Device device_;
  OwnedStream stream_;
  /// A thread sleeps while it waits for this. Waiting for the stream would spin, and on a busy core use up its time.
  OwnedEvent finished_ = create_event(cudaEventDisableTiming | cudaEventBlockingSync);
  PinnedBuffer pinned_;
  Buffer memory_;
  std::byte* host_ = nullptr;
  std::size_t float_chunks_ = 0;
  std::size_t kernel_chunks_ = 0;  ///< The float chunks and the difference chunks together.
};

class BatchLoader final : public StoredLoader {
 public:
  explicit BatchLoader(Device device) {
    const DeviceGuard guard(device);
    earlier_work_ = create_event(cudaEventDisableTiming);
    while (batches_.size() < kBatchesInFlight) batches_.emplace_back(device);
  }

  void load(std::span<const Piece> pieces, std::span<std::byte> out, const Queue& queue, Work& work) override {
    const DeviceGuard guard(queue.device);
    check(cudaEventRecord(earlier_work_.get(), stream_of(queue)), "marking the stream");
    try {
      for (std::size_t turn = 0; !pieces.empty(); ++turn) {
        std::size_t count = 0;
        for (std::size_t bytes = 0; count < pieces.size() && bytes < kBatchBytes; ++count) {
          // Each further link of a chain counts too, so that a long chain takes no more memory than one delta.
          bytes += pieces[count].original_bytes;
          for (const Piece* base = pieces[count].base.get(); base != nullptr && base->base; base = base->base.get()) {
            bytes += base->original_bytes;
          }
        }
        Batch& batch = batches_[turn % kBatchesInFlight];
        batch.finish();
        check(cudaStreamWaitEvent(batch.stream(), earlier_work_.get()), "ordering streams");
        batch.start(pieces.first(count), out, queue.lend, work);
        pieces = pieces.subspan(count);
      }
      for (Batch& batch : batches_) batch.finish();
    } catch (...) {
      for (Batch& batch : batches_) batch.abandon();
      throw;
    }
  }

 private:
  OwnedEvent earlier_work_;
  std::vector<Batch> batches_;
};

}  // namespace

std::unique_ptr<StoredLoader> make_stored_loader(Device device) { return std::make_unique<BatchLoader>(device); }

}  // namespace welter::cuda
