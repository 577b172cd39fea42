#include "load/decode_ahead.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "load/event.hpp"
#include "load/ring.hpp"
#include "weights/linear/product.hpp"
#include "welter/error.hpp"

namespace welter {
namespace {

constexpr std::size_t kSlots = 2;

}  // namespace

struct DecodeAhead::State {
  std::vector<Item> order;
  Queue queue;
  Ring<Event> ring;
  std::size_t expected = 0;

  /// This also runs if construction fails halfway, since a capture cannot end until the side stream has rejoined the
  /// queue.
  ~State() {
    try {
      if (!order.empty()) ring.join(queue);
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

  [[nodiscard]] auto decoding(std::size_t index) const {
    return [&item = order[index]](std::span<std::byte> slot, const Queue& side) {
      prepare(item.matrix, item.choice.schedule.pipeline, slot, side, item.choice.decode_multiprocessors);
    };
  }

  void expect(std::size_t index) {
    expected = index;
    std::size_t next = index + ring.slots();
    while (next < order.size() && ring.start(next, ring.bytes() / kSlots, decoding(next))) ++next;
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
  state_.reset(new State{std::move(order), queue, {slots.first(needed), {queue.device, side_stream, queue.threads}}});
  if (!state_->order.empty()) state_->ring.follow(queue);
  state_->expect(0);
}

DecodeAhead::~DecodeAhead() = default;

bool DecodeAhead::use(const PackedView& matrix,
                      const std::function<void(std::span<const std::byte>, const Schedule&)>& product) {
  const std::optional<std::size_t> index = state_->place_of(matrix);
  if (!index) return false;
  Ring<Event>& ring = state_->ring;
  const auto slot = ring.take(*index, ring.bytes() / kSlots, state_->decoding(*index), state_->queue);
  try {
    product(slot, state_->order[*index].choice.schedule);
  } catch (...) {
    ring.follow(state_->queue);  // The product may have enqueued some of its reads.
    throw;
  }
  ring.release(state_->queue);
  state_->expect(*index + 1);
  return true;
}

}  // namespace welter
