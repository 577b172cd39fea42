#include <fmt/core.h>

#include <algorithm>

#include "load/decode_ahead.hpp"
#include "weights/linear/product.hpp"
#include "welter/error.hpp"
#include "welter/linear.hpp"

namespace welter {
namespace {

std::vector<DecodeAhead::Item> decoded_ahead(Pass::Order order, std::int64_t tokens, std::size_t room_bytes) {
  if (tokens < 0) throw Error(fmt::format("a pass cannot have {} tokens", tokens));
  std::vector<DecodeAhead::Item> items;
  for (const Linear* linear : order) {
    const std::optional<Choice> choice = linear->ahead(tokens);
    if (!choice) continue;
    const DecodeAhead::Item item{linear->view(), *choice};
    if (DecodeAhead::slot_bytes({&item, 1}) <= room_bytes) items.push_back(item);
  }
  return items;
}

}  // namespace

std::size_t Pass::slot_bytes(Order order, std::int64_t tokens, std::size_t room_bytes) {
  return DecodeAhead::slot_bytes(decoded_ahead(order, tokens, room_bytes));
}

struct Pass::State {
  std::vector<DecodeAhead::Item> items;
  std::int64_t tokens;
  Queue queue;
  DecodeAhead decoding;
};

Pass::Pass(Order order, std::int64_t tokens, std::span<std::byte> slots, const Queue& queue, void* side_stream,
           std::size_t room_bytes) {
  for (const Linear* linear : order) linear->require_device(queue);
  const std::vector<DecodeAhead::Item> items = decoded_ahead(order, tokens, room_bytes);
  state_.reset(new State{items, tokens, queue, {items, slots, queue, side_stream}});
}

Pass::~Pass() = default;

std::optional<Choice> Pass::ahead(const Linear& linear, std::int64_t tokens) const {
  if (tokens != state_->tokens || linear.options().mode != Mode::fast) return std::nullopt;
  const auto found = std::ranges::find_if(state_->items, [&](const DecodeAhead::Item& item) {
    return item.matrix.data == linear.view().data && item.matrix.info == linear.info();
  });
  return found == state_->items.end() ? std::nullopt : std::optional(found->choice);
}

std::size_t Pass::workspace_bytes(const Linear& linear, const Product& product) const {
  const std::optional<Choice> choice = ahead(linear, product.tokens);
  if (!choice) return linear.workspace_bytes(product);
  return ScheduledProduct(linear.info(), product.tokens, choice->schedule, linear.device())
      .prepared_workspace_bytes(linear.completed(product));
}

void Pass::multiply(const Linear& linear, const Product& product, std::span<std::byte> workspace) {
  if (!ahead(linear, product.tokens)) return linear.multiply(product, workspace, state_->queue);
  state_->decoding.use(linear.view(), [&](std::span<const std::byte> scratch, const Schedule& schedule) {
    ScheduledProduct(linear.info(), product.tokens, schedule, linear.device())
        .multiply_prepared(linear.view().data, scratch, linear.completed(product), workspace, state_->queue);
  });
}

}  // namespace welter
