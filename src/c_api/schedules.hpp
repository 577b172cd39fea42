// The schedule of a product, for callers that do not choose one.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "welter/decode_ahead.hpp"

namespace welter::c_api {

/// One matrix's schedules. Choosing takes longer than a launch, so it is done once for each token count.
class Schedules {
 public:
  struct Ways {
    Schedule alone;
    std::optional<Choice> ahead;  ///< In a pass, if the plan decodes this product ahead.
  };

  /// `plan` may be null.
  Schedules(const MatrixInfo& matrix, Device device, std::shared_ptr<const Plan> plan)
      : matrix_(matrix), device_(device), plan_(std::move(plan)) {}

  Ways at(std::int64_t tokens) const {
    const std::scoped_lock lock(mutex_);
    if (const auto found = remembered_.find(tokens); found != remembered_.end()) return found->second;
    if (remembered_.size() == kMostRemembered) remembered_.clear();
    const bool has_plan = plan_ && device_.is_cuda() && tokens > 0;
    const auto planned = has_plan ? plan_->find(matrix_, tokens, gpu_properties(device_)) : std::nullopt;
    const bool is_ahead = planned && planned->decode_multiprocessors != 0;
    Schedule alone = planned && !is_ahead ? planned->schedule : default_schedule(matrix_, tokens, device_);
    alone.pdl = alone.pipeline == Pipeline::direct;  // Loading has waited, so nothing still writes the weights.
    return remembered_[tokens] = {alone, is_ahead ? planned : std::nullopt};
  }

 private:
  static constexpr std::size_t kMostRemembered = 1024;

  MatrixInfo matrix_;
  Device device_;
  std::shared_ptr<const Plan> plan_;
  mutable std::mutex mutex_;
  mutable std::map<std::int64_t, Ways> remembered_;
};

}  // namespace welter::c_api
