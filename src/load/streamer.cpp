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
  cuda::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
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

  static auto filling(const StreamedWeight& weight) {
    return [&weight](std::span<std::byte> slot, const Queue& queue) { weight.fill(slot.data(), queue); };
  }

  void look_ahead() {
    Forecast::Position at = forecast.position();
    if (ring.slots() > 1) at = {ring.latest(1), ring.latest()};
    if (ring.slots() == 1) at = {at.item, ring.latest()};
    while (ring.slots() < std::min(kMostSlots, weights.size())) {
      at = {at.item, forecast.after(at)};
      const StreamedWeight& weight = *weights.at(at.item);
      if (!ring.start(at.item, weight.slot_bytes(), filling(weight))) return;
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

StreamedWeight::StreamedWeight(std::shared_ptr<Streamer> streamer, std::span<const std::byte> bytes, const Queue& queue)
    : streamer_(std::move(streamer)), bytes_(bytes) {
  Streamer::State& state = *streamer_->state_;
  state.require_device(queue);
  if (bytes.size() > state.ring.bytes() || is_being_captured(queue)) return;
  const std::scoped_lock lock(state.mutex);
  state.ring.follow(queue);
  key_ = ++state.last_key;
  state.weights[key_] = this;
  state.forecast.add(key_);
}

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
  const std::byte* slot = state.ring.take(key_, slot_bytes(), Streamer::State::filling(*this), queue).data();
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
  state.look_ahead();
}

}  // namespace welter
