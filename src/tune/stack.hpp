// A model's projections alone, packed and run one after another: the step that `welter tune` times.
#pragma once

#include "tune/projections.hpp"
#include "tune/stopwatch.hpp"
#include "tune/tune.hpp"
#include "welter/linear.hpp"

namespace welter {

class Stack {
 public:
  Stack(const std::filesystem::path& model, const ModelOptions& options);

  /// The matrices that the step multiplies by, in order.
  [[nodiscard]] std::vector<MatrixInfo> matrices() const;
  /// What the budget leaves for scratch.
  [[nodiscard]] std::size_t scratch_room() const { return scratch_room_; }
  /// This serves as the `StepTimer`.
  double seconds(const Plan& plan, std::int64_t tokens);

 private:
  void make_activations(std::int64_t tokens);

  Stopwatch watch_;
  Stopwatch side_;
  std::shared_ptr<Scheduler> scheduler_;
  std::vector<Linear> layers_;
  std::size_t scratch_room_ = kMostScratchBytes;
  std::int64_t activation_tokens_ = 0;
  Buffer x_;
  Buffer y_;
  Buffer workspace_;
  Buffer slots_;
};

}  // namespace welter
