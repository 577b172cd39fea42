// Running a product by a given schedule. `Linear` chooses the schedule; the benchmark and the tests give their own.
#pragma once

#include <cstddef>
#include <span>

#include "weights/schedule/launch_config.hpp"
#include "welter/product.hpp"

namespace welter {

/// A schedule that has been checked for one matrix and one token count, with all that follows from it.
class ScheduledProduct {
 public:
  /// Throws if the device cannot run the schedule on this matrix.
  ScheduledProduct(const MatrixInfo& matrix, std::int64_t tokens, const Schedule& schedule, Device device);

  [[nodiscard]] const Schedule& schedule() const { return schedule_; }

  // In all of these, the matrix, the token count and the device must be those of the constructor.

  /// The workspace that `multiply` needs. Only the product's sizes, strides and alignment matter.
  [[nodiscard]] std::size_t workspace_bytes(const Product& product) const;
  /// `workspace` is aligned to 256 bytes, and its contents do not matter.
  void multiply(const std::byte* packed, const Product& product, std::span<std::byte> workspace,
                const Queue& queue) const;

  /// The workspace that `multiply_prepared` needs, which does not include the scratch.
  [[nodiscard]] std::size_t prepared_workspace_bytes(const Product& product) const;
  /// The rest of `multiply`, after `prepare` has filled the scratch.
  void multiply_prepared(const std::byte* packed, std::span<const std::byte> scratch, const Product& product,
                         std::span<std::byte> workspace, const Queue& queue) const;

 private:
  [[nodiscard]] std::size_t staged_x_bytes(const Product& complete) const;
  [[nodiscard]] std::size_t staged_y_bytes(const Product& complete) const;

  MatrixInfo matrix_;
  Schedule schedule_;
  bool runs_on_gpu_;  // It is false on the CPU, and for no tokens.
  LaunchConfig config_{};
  std::size_t scratch_bytes_ = 0;
  std::size_t kernel_bytes_ = 0;
};

/// Runs a pipeline's first step alone, so that it can run ahead on another stream. It fills `scratch_bytes` of
/// `scratch`, using at most `multiprocessors` SMs, or all of them for 0.
void prepare(const PackedView& matrix, Pipeline pipeline, std::span<std::byte> scratch, const Queue& queue,
             int multiprocessors = 0);

/// See `Linear::multiply_routed`. A GPU takes the rule's schedule, unless it is given another that the rule might take.
void multiply_routed(const PackedView& experts, const Routing& routing, const Product& product, const Queue& queue,
                     const std::optional<Schedule>& given = {});

// For a single product, these two make a `ScheduledProduct` and call its function of the same name.
#pragma GCC visibility push(default)
std::size_t workspace_bytes(const MatrixInfo& matrix, const Product& product, const Schedule& schedule, Device device);
void multiply(const PackedView& matrix, const Product& product, const Schedule& schedule,
              std::span<std::byte> workspace, const Queue& queue);
#pragma GCC visibility pop

}  // namespace welter
