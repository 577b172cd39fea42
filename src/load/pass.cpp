#include <fmt/core.h>

#include <algorithm>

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

Pass::Pass(Order order, std::int64_t tokens, std::span<std::byte> slots, const Queue& queue, void* side_stream,
           std::size_t room_bytes)
    : items_([&] {
        for (const Linear* linear : order) linear->require_device(queue);
        return decoded_ahead(order, tokens, room_bytes);
      }()),
      tokens_(tokens),
      queue_(queue),
      ahead_(items_, slots, queue, side_stream) {}

std::optional<Choice> Pass::ahead(const Linear& linear, std::int64_t tokens) const {
  if (tokens != tokens_ || linear.options().mode != Mode::fast) return std::nullopt;
  const auto found = std::ranges::find_if(items_, [&](const DecodeAhead::Item& item) {
    return item.matrix.data == linear.view().data && item.matrix.info == linear.info();
  });
  return found == items_.end() ? std::nullopt : std::optional(found->choice);
}

std::size_t Pass::workspace_bytes(const Linear& linear, const Product& product) const {
  const std::optional<Choice> choice = ahead(linear, product.tokens);
  if (!choice) return linear.workspace_bytes(product);
  return welter::workspace_bytes(linear.info(), linear.completed(product), choice->schedule, linear.device()) -
         scratch_bytes(linear.info(), choice->schedule.pipeline);
}

void Pass::multiply(const Linear& linear, const Product& product, std::span<std::byte> workspace) {
  if (!ahead(linear, product.tokens)) return linear.multiply(product, workspace, queue_);
  ahead_.use(linear.view(), [&](std::span<const std::byte> scratch, const Schedule& schedule) {
    multiply_prepared(linear.view(), scratch, linear.completed(product), schedule, workspace, queue_);
  });
}

void Pass::use_decoded(const Linear& linear, const std::function<void(const Bf16*)>& product) {
  const std::optional<Choice> choice = ahead(linear, tokens_);
  if (!choice || choice->schedule.pipeline != Pipeline::full_decode) {
    throw Error("this pass does not decode the matrix to BF16");
  }
  ahead_.use(linear.view(), [&](std::span<const std::byte> scratch, const Schedule& /*schedule*/) {
    product(reinterpret_cast<const Bf16*>(scratch.data()));
  });
}

}  // namespace welter
