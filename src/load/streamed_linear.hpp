// A `Linear` whose packed bytes stay in host memory.
#pragma once

#include "load/streamer.hpp"
#include "welter/linear.hpp"

namespace welter {

class StreamedLinear {
 public:
  /// Copies `resident` into pinned host memory of exactly its size. Waits for the queue.
  StreamedLinear(const Linear& resident, std::shared_ptr<Streamer> streamer, const Queue& queue);

  /// The matrix where it lies. The device reads it over the bus, which suits looking up rows.
  [[nodiscard]] const Linear& linear() const { return linear_; }

  /// As `Linear`'s functions. The workspace includes a slot, for the products that the streamer's ring cannot serve.
  [[nodiscard]] std::size_t workspace_bytes(const Product& product) const;
  void multiply(const Product& product, std::span<std::byte> workspace, const Queue& queue) const;

 private:
  [[nodiscard]] std::size_t slot_bytes() const;

  std::shared_ptr<std::byte> bytes_;
  Linear linear_;
  StreamedWeight weight_;
};

}  // namespace welter
