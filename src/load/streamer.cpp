#include "load/streamer.hpp"

#include <fmt/core.h>

#include <mutex>
#include <utility>

#include "base/gpu.hpp"
#include "load/event.hpp"
#include "load/forecast.hpp"
#include "load/ring.hpp"
#include "welter/error.hpp"

namespace welter {
namespace {

/// This bounds what is started in vain after each wrong guess.
constexpr std::size_t kMostSlots = 32;

/// Null for the CPU.
std::shared_ptr<void> make_side_stream(Device device) {
  if (!device.is_cuda()) return nullptr;
  require_supported(device);
#ifdef WELTER_HAS_CUDA
  const cuda::DeviceGuard guard(device);
  cudaStream_t stream = nullptr;
  // The high priority lets decoding take its SMs from a product that would fill them all.
  cuda::check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, -1), "creating a stream");
  return cuda::OwnedStream(stream);
#else
  return nullptr;
#endif
}

bool is_being_captured([[maybe_unused]] const Queue& queue) {
#ifdef WELTER_HAS_CUDA
  if (queue.device.is_cuda()) {
    const cuda::DeviceGuard guard(queue.device);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cuda::check(cudaStreamIsCapturing(cuda::stream_of(queue), &status), "asking whether a stream is being captured");
    return status != cudaStreamCaptureStatusNone;
  }
#endif
  return false;
}

}  // namespace

struct Streamer::State {
  using Key = Forecast::Key;

  State(std::span<std::byte> memory, Device device)
      : stream(make_side_stream(device)), side{device, stream.get()}, ring(memory, side) {}

  void require_device(const Queue& queue) const {
    if (queue.device == side.device) return;
    throw Error(fmt::format("the streamer is on device {} and the queue on device {}", side.device.cuda_index,
                            queue.device.cuda_index));
  }

  /// On the CPU the caller's threads do the side queue's work too.
  static auto filling(const StreamedWeight& weight, int threads) {
    return [&weight, threads](std::span<std::byte> slot, const Queue& queue) {
      weight.fill(slot.data(), {queue.device, queue.stream, threads});
    };
  }

  void look_ahead(int threads) {
    Forecast::Position at = forecast.position();
    if (ring.slots() > 1) at = {ring.latest(1), ring.latest()};
    if (ring.slots() == 1) at = {at.item, ring.latest()};
    while (ring.slots() < std::min(kMostSlots, weights.size())) {
      at = {at.item, forecast.after(at)};
      const StreamedWeight& weight = *weights.at(at.item);
      if (!ring.start(at.item, weight.slot_bytes(), filling(weight, threads))) return;
    }
  }

  std::shared_ptr<void> stream;
  Queue side;
  std::mutex mutex;  // For all below.
  Ring<Event> ring;
  Forecast forecast;
  std::map<Key, const StreamedWeight*> weights;
  Key last_key = 0;
  bool is_taken = false;
  bool may_be_filling = false;
};

Streamer::Streamer(std::span<std::byte> ring, Device device) : state_(std::make_unique<State>(ring, device)) {}

Streamer::~Streamer() = default;

StreamedWeight::StreamedWeight(std::shared_ptr<Streamer> streamer, std::size_t slot_bytes, Fill fill,
                               const Queue& queue)
    : streamer_(std::move(streamer)), slot_bytes_(slot_bytes), fill_(std::move(fill)) {
  Streamer::State& state = *streamer_->state_;
  state.require_device(queue);
  if (slot_bytes > state.ring.bytes() || is_being_captured(queue)) return;
  const std::scoped_lock lock(state.mutex);
  state.ring.follow(queue);
  key_ = ++state.last_key;
  state.weights[key_] = this;
  state.forecast.add(key_);
}

StreamedWeight::StreamedWeight(std::shared_ptr<Streamer> streamer, std::span<const std::byte> bytes, const Queue& queue)
    : StreamedWeight(
          std::move(streamer), bytes.size(), [bytes](std::byte* slot, const Queue& on) { copy_bytes(bytes, slot, on); },
          queue) {}

StreamedWeight::StreamedWeight(std::shared_ptr<Streamer> streamer, const StoredView& values, const Queue& queue)
    : StreamedWeight(
          std::move(streamer), values.info.original_bytes,
          [values](std::byte* slot, const Queue& on) { decode_stored(values, slot, on); }, queue) {}

StreamedWeight::~StreamedWeight() {
  Streamer::State& state = *streamer_->state_;
  const std::scoped_lock lock(state.mutex);
  if (state.weights.erase(key_) == 0) return;
  state.forecast.remove(key_);
  try {
    // The side stream may still be reading this weight's bytes, or writing to a ring that is freed next.
    if (std::exchange(state.may_be_filling, false)) synchronize(state.side);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a broken or closed driver runs nothing any more.
  }
}

const std::byte* StreamedWeight::take(const Queue& queue) const {
  Streamer::State& state = *streamer_->state_;
  state.require_device(queue);
  if (key_ == 0 || is_being_captured(queue)) return nullptr;
  const std::scoped_lock lock(state.mutex);
  if (state.is_taken) return nullptr;
  state.may_be_filling = true;
  const std::byte* slot =
      state.ring.take(key_, slot_bytes_, Streamer::State::filling(*this, queue.threads), queue).data();
  state.forecast.observe(key_);
  state.is_taken = true;
  return slot;
}

void StreamedWeight::release(const Queue& queue) const {
  Streamer::State& state = *streamer_->state_;
  const std::scoped_lock lock(state.mutex);
  if (!std::exchange(state.is_taken, false)) return;
  state.may_be_filling = true;
  state.ring.release(queue);
  state.look_ahead(queue.threads);
}

}  // namespace welter
