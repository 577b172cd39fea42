// Running the first step of later products' pipelines on a side stream, while earlier layers work.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "welter/plan.hpp"

namespace welter {

/// One pass through a model in a known order, on a `Ring` of two slots: one is read while the other is filled.
///
/// It never allocates device memory or synchronises. A CUDA graph can capture it, from construction to destruction.
class DecodeAhead {
 public:
  struct Item {
    PackedView matrix;
    Choice choice;  ///< Its pipeline is any but `direct`.
  };

  /// The size of both slots together.
  static std::size_t slot_bytes(std::span<const Item> order);

  /// Starts on the first two matrices of `order`, which is the order in which `use` is expected. `slots` is aligned to
  /// 256 bytes. It, the matrices and `side_stream`, a second cudaStream_t of the queue's device, outlive this object.
  DecodeAhead(std::vector<Item> order, std::span<std::byte> slots, const Queue& queue, void* side_stream);
  /// Makes the queue wait for the side stream. Later work in the queue may then reuse the slots.
  ~DecodeAhead();

  /// Calls `product` with the matrix's scratch, so that it can enqueue `multiply_prepared` in the queue, and then
  /// starts on the next matrices. Any order of calls gives the right result; an unexpected call only waits for its
  /// decoding. Returns false and does nothing if the matrix is not in the order.
  bool use(const PackedView& matrix,
           const std::function<void(std::span<const std::byte> scratch, const Schedule& schedule)>& product);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace welter
