#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/gpu.hpp"
#include "base/synthetic.hpp"
#include "bench/rig.hpp"
#include "check.hpp"
#include "weights/linear/cublas.hpp"
#include "welter/linear.hpp"

namespace welter::cli {
namespace {

constexpr std::int64_t kColumns = 4096;
constexpr std::int64_t kGpuRows = 14336;
constexpr std::int64_t kCpuRows = 1024;
constexpr std::int64_t kMostCopies = 16;
/// A smaller speed-up than this may be noise.
constexpr double kLeastGain = 1.03;

/// Products take copies of the matrix in turn, so that none finds its weights in the cache.
class Race {
 public:
  Race(Layout layout, Device device, std::int64_t most_tokens)
      : rig_(bench::make_rig(device, 0)), device_(device), rows_(device.is_cuda() ? kGpuRows : kCpuRows) {
    const std::vector<Bf16> weights = synthetic_weights("gaussian", rows_, kColumns, 1);
    const std::int64_t bytes = rows_ * kColumns * std::int64_t{sizeof(Bf16)};
    const std::int64_t copies = std::clamp<std::int64_t>(4 * rig_->cache_bytes() / bytes + 1, 3, kMostCopies);
    for (std::int64_t copy = 0; copy < copies; ++copy) {
      copy_bytes(std::as_bytes(std::span(weights)), plain_.emplace_back(bytes, device).data(), rig_->queue());
      packed_.emplace_back(dense(copy), layout, rig_->queue(), LinearOptions{});
      if (!uses_cublas()) uncompressed_.emplace_back(dense(copy), Layout::dense, rig_->queue(), LinearOptions{});
    }
    x_ = Buffer(most_tokens * kColumns * sizeof(Bf16), device);
    y_ = Buffer(most_tokens * rows_ * sizeof(Bf16), device);
    copy_bytes(std::as_bytes(std::span(weights)).first(x_.size()), x_.data(), rig_->queue());
    rig_->wait();
  }

  [[nodiscard]] bool uses_cublas() const { return device_.is_cuda() && has_cublas(); }
  [[nodiscard]] const MatrixInfo& info() const { return packed_.front().info(); }

  [[nodiscard]] bool can_run(std::int64_t tokens) const {
    const auto decodes = [&](const std::vector<Linear>& layers) {
      return layers.front().schedule({.tokens = tokens}).pipeline == Pipeline::full_decode;
    };
    return !device_.is_cuda() || uses_cublas() || !(decodes(packed_) || decodes(uncompressed_));
  }

  double speed_up(std::int64_t tokens) {
    const Product product{x_.as<Bf16>(), y_.as<Bf16>(), tokens};
    const double control = uses_cublas() ? best_of_cublas(product) : microseconds(uncompressed_, product);
    return control / microseconds(packed_, product);
  }

 private:
  [[nodiscard]] DenseView dense(std::size_t copy) const { return {plain_[copy].as<Bf16>(), rows_, kColumns}; }

  double microseconds(const std::function<void(std::size_t copy)>& launch) {
    constexpr int kReplays = 5;
    launch(0);  // A kernel is loaded on its first launch, which is best kept out of a capture.
    const Recording lap = rig_->record([&] {
      for (std::size_t copy = 0; copy < plain_.size(); ++copy) launch(copy);
    });
    std::vector<double> times = rig_->time(lap, kReplays);
    std::ranges::sort(times);
    return times[kReplays / 2];
  }

  double microseconds(const std::vector<Linear>& layers, const Product& product) {
    for (const Linear& layer : layers) make_room(workspace_, layer.workspace_bytes(product), device_);
    return microseconds([&](std::size_t copy) { layers[copy].multiply(product, workspace_.span(), rig_->queue()); });
  }

  double best_of_cublas(const Product& product) {
    double best = HUGE_VAL;
    if constexpr (cuda::kBuilt) {
      make_room(workspace_, kCublasWorkspaceBytes, device_);
      const std::span workspace = workspace_.span().first(kCublasWorkspaceBytes);
      for (const CublasAlgorithm& algorithm : cublas_algorithms(dense(0), product, workspace.size(), device_)) {
        best = std::min(best, microseconds([&](std::size_t copy) {
                          cublas_multiply(dense(copy), product, algorithm, workspace, rig_->queue());
                        }));
      }
    }
    if (!std::isfinite(best)) throw Error("cuBLAS offers no algorithm to compare with");
    return best;
  }

  std::unique_ptr<bench::Rig> rig_;
  Device device_;
  std::int64_t rows_;
  std::vector<Buffer> plain_;
  std::vector<Linear> packed_;
  std::vector<Linear> uncompressed_;
  Buffer x_;
  Buffer y_;
  Buffer workspace_;
};

}  // namespace

std::string measure_gain(Layout layout, Device device) {
  using Counts = std::vector<std::int64_t>;
  const Counts counts = device.is_cuda() ? Counts{1, 8, 32, 64, 128, 256, 512, 2048} : Counts{1, 8};
  Race race(layout, device, counts.back());
  std::vector<std::string> figures;
  std::int64_t gains_up_to = 0;
  double worst = HUGE_VAL;
  for (const std::int64_t tokens : counts) {
    if (!race.can_run(tokens)) continue;
    const double speed_up = race.speed_up(tokens);
    figures.push_back(fmt::format("{:.2f}x at {}", speed_up, tokens));
    worst = std::min(worst, speed_up);
    if (worst >= kLeastGain) gains_up_to = tokens;
  }
  const std::string verdict = gains_up_to == 0 ? "pays in memory only"
                              : gains_up_to == 1
                                  ? "pays in memory, and in speed at 1 token"
                                  : fmt::format("pays in memory, and in speed up to {} tokens", gains_up_to);
  return fmt::format("{}. A {}x{} matrix takes {:.0f}% of BF16's bytes. Against {}, untuned, it is {} tokens", verdict,
                     race.info().out_features, kColumns, 100 * race.info().bits_per_weight() / 16,
                     race.uses_cublas() ? "cuBLAS" : "Welter's own uncompressed kernel", fmt::join(figures, ", "));
}

}  // namespace welter::cli
