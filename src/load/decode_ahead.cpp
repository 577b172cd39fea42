#include "load/decode_ahead.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/host_device.hpp"
#include "weights/linear/product.hpp"
#include "welter/error.hpp"

#ifdef WELTER_HAS_CUDA
#include "base/cuda/runtime.hpp"
#endif

namespace welter {
namespace {

constexpr std::size_t kSlots = 2;

/// A point in one queue that another can wait for. On the CPU it does nothing, since work there is finished when its
/// call returns.
class Event {
#ifdef WELTER_HAS_CUDA
 public:
  void record(const Queue& queue) {
    if (!queue.device.is_cuda()) return;
    const cuda::DeviceGuard guard(queue.device);
    if (!event_) event_ = cuda::create_event(cudaEventDisableTiming);
    cuda::check(cudaEventRecord(event_.get(), cuda::stream_of(queue)), "recording an event");
  }

  void hold_back(const Queue& queue) const {
    if (!event_) return;
    const cuda::DeviceGuard guard(queue.device);
    cuda::check(cudaStreamWaitEvent(cuda::stream_of(queue), event_.get()), "ordering two streams");
  }

 private:
  cuda::OwnedEvent event_;
#else
 public:
  void record(const Queue& /*queue*/) {}
  void hold_back(const Queue& /*queue*/) const {}
#endif
};

struct Slot {
  std::span<std::byte> memory;
  std::optional<std::size_t> item;
  Event filled;
};

}  // namespace

struct DecodeAhead::State {
  std::vector<Item> order;
  Queue queue;
  Queue side;
  std::array<Slot, kSlots> slots{};
  Event reached{};
  std::size_t expected = 0;

  /// This also runs if construction fails halfway, since a capture cannot end until the side stream has rejoined the
  /// queue.
  ~State() {
    try {
      for (const Slot& slot : slots) slot.filled.hold_back(queue);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a broken queue fails its owner's next call too.
    }
  }

  /// Searches from the expected place, since a model may use one matrix several times.
  [[nodiscard]] std::optional<std::size_t> place_of(const PackedView& matrix) const {
    for (std::size_t distance = 0; distance < order.size(); ++distance) {
      const std::size_t index = (expected + distance) % order.size();
      if (order[index].matrix.data == matrix.data && order[index].matrix.info == matrix.info) return index;
    }
    return std::nullopt;
  }

  /// Every reader of the slot's old contents is in the queue by now, so the side stream waits for the queue. The slot's
  /// earlier writers were on the side stream itself.
  void fill(std::size_t index) {
    Slot& slot = slots[index % kSlots];
    if (index >= order.size() || slot.item == index) return;
    const auto& [matrix, choice] = order[index];
    reached.record(queue);
    reached.hold_back(side);
    slot.item.reset();
    prepare(matrix, choice.schedule.pipeline, slot.memory, side, choice.decode_multiprocessors);
    slot.filled.record(side);
    slot.item = index;
  }

  void expect(std::size_t index) {
    expected = index;
    for (std::size_t ahead = 0; ahead < kSlots; ++ahead) fill(index + ahead);
  }
};

std::size_t DecodeAhead::slot_bytes(std::span<const Item> order) {
  std::size_t largest = 0;
  for (const auto& [matrix, choice] : order) {
    largest = std::max(largest, scratch_bytes(matrix.info, choice.schedule.pipeline));
  }
  return kSlots * round_up(largest, kWorkspaceAlignment);
}

DecodeAhead::DecodeAhead(std::vector<Item> order, std::span<std::byte> slots, const Queue& queue, void* side_stream) {
  const std::size_t needed = slot_bytes(order);
  if (slots.size() < needed) throw Error(fmt::format("the slots have {} bytes and need {}", slots.size(), needed));
  state_.reset(new State{std::move(order), queue, {queue.device, side_stream, queue.threads}});
  for (std::size_t index = 0; index < kSlots; ++index) {
    state_->slots[index].memory = slots.subspan(index * needed / kSlots, needed / kSlots);
  }
  state_->expect(0);
}

DecodeAhead::~DecodeAhead() = default;

bool DecodeAhead::use(const PackedView& matrix,
                      const std::function<void(std::span<const std::byte>, const Schedule&)>& product) {
  const std::optional<std::size_t> index = state_->place_of(matrix);
  if (!index) return false;
  state_->fill(*index);
  const Slot& slot = state_->slots[*index % kSlots];
  slot.filled.hold_back(state_->queue);
  product(slot.memory, state_->order[*index].choice.schedule);
  state_->expect(*index + 1);
  return true;
}

}  // namespace welter
