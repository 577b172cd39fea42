#include "check.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/bf16.hpp"
#include "base/gpu.hpp"
#include "base/synthetic.hpp"
#include "bench/rig.hpp"
#include "check_support.hpp"
#include "weights/linear/cublas.hpp"
#include "weights/linear/product.hpp"
#include "weights/schedule/schedule.hpp"
#include "welter/linear.hpp"

namespace welter::cli {
namespace {

using bench::Expected;

struct Case {
  const char* kind;
  std::int64_t out_features;  ///< It divides among `kExperts`, in pairs of rows.
  std::int64_t in_features;
};

// The first fills no tile. The second is long enough for every split, and the third is more than a wave of blocks.
constexpr Case kGpuCases[] = {{"outliers", 1000, 1001}, {"heavy", 576, 8192}, {"gaussian", 12288, 2048}};
constexpr Case kCpuCases[] = {{"outliers", 200, 1001}, {"heavy", 576, 256}};
constexpr std::int64_t kGpuTokens[] = {1, 7, 16, 24, 33, 64, 100, 128, 200, 300, 1100};
constexpr std::int64_t kCpuTokens[] = {1, 7, 70};
constexpr int kExperts = 4;
/// Outputs that are compared on the host come from at most this many tokens.
constexpr std::int64_t kMostHostTokens = 200;

/// Every BF16 pattern, scattered among ordinary weights, must come back from decoding and from looking up rows.
void check_decoding(Layout layout, bench::Rig& rig) {
  constexpr std::int64_t kRows = 1030;
  constexpr std::int64_t kColumns = 1001;
  constexpr int kSpacing = 13;
  std::vector<Bf16> weights = synthetic_weights("gaussian", kRows, kColumns, 1);
  for (std::size_t pattern = 0; pattern <= UINT16_MAX; ++pattern) {
    weights[pattern * kSpacing] = static_cast<Bf16>(pattern);
  }
  const Buffer dense = upload(weights, rig);
  const PackedMatrix matrix({dense.as<Bf16>(), kRows, kColumns}, layout, LayoutPolicy::forced, rig.queue());
  const Linear linear(matrix.view(), rig.queue().device);
  const Buffer out(dense.size(), rig.queue().device);
  rig.fill(out.span(), bench::kPoisonByte);
  linear.decode(out.as<Bf16>(), rig.queue());
  require(download<Bf16>(out, kRows * kColumns, rig) == weights, "decoding");

  std::vector<std::int64_t> all_rows(kRows);
  std::iota(all_rows.begin(), all_rows.end(), 0);
  const Buffer rows = upload(all_rows, rig);
  rig.fill(out.span(), bench::kPoisonByte);
  linear.gather_rows({rows.as<std::int64_t>(), kRows}, out.as<Bf16>(), rig.queue());
  require(download<Bf16>(out, kRows * kColumns, rig) == weights, "looking up rows");
}

/// The products of one matrix.
class ProductChecks {
 public:
  ProductChecks(const Case& source, Layout layout, std::int64_t most_tokens, bench::Rig& rig)
      : rig_(rig),
        device_(rig.queue().device),
        rows_(source.out_features),
        // Tokens start on 16-byte boundaries, as experts need them to.
        x_stride_(round_up<std::int64_t>(source.in_features, 8)),
        dense_(upload(synthetic_weights(source.kind, rows_, source.in_features, 1), rig)),
        matrix_({dense_.as<Bf16>(), rows_, source.in_features}, layout, LayoutPolicy::forced, rig.queue()),
        biases_(synthetic_weights("gaussian", 1, rows_, 2)),
        bias_(upload(biases_, rig)),
        expected_(most_tokens * rows_ * sizeof(Expected), device_),
        y_(most_tokens * rows_ * sizeof(Bf16), device_),
        again_(y_.size(), device_) {
    const std::int64_t width = source.in_features;
    std::vector<Bf16> inputs = synthetic_weights("gaussian", most_tokens, width, 3);
    std::vector<Bf16> padded(most_tokens * x_stride_);
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      inputs[index] = to_bf16(64 * to_float(inputs[index]));  // Gates then reach the bend of silu.
      padded[index / width * x_stride_ + index % width] = inputs[index];
    }
    x_ = upload(inputs, rig);
    padded_x_ = upload(padded, rig);
    rig.reference({dense_.as<Bf16>(), rows_, width}, x_.as<Bf16>(), most_tokens, expected_.as<Expected>());
    host_expected_ = download<Expected>(expected_, std::min(most_tokens, kMostHostTokens) * rows_, rig);
  }

  /// Returns the number of products.
  int run(std::int64_t tokens) {
    const Schedule usual = Linear(matrix_.view(), device_).schedule({.tokens = tokens});
    std::vector<Schedule> schedules = candidate_schedules(matrix_.info(), tokens, device_);
    if (std::ranges::find(schedules, usual) == schedules.end()) schedules.push_back(usual);
    std::erase_if(schedules, [&](const Schedule& schedule) { return !can_run(schedule); });
    for (const Schedule& schedule : schedules) check_plain(tokens, schedule);
    int products = 2 * static_cast<int>(schedules.size());
    if (tokens > kMostHostTokens) return products;
    if (can_run(usual)) products += check_epilogues(tokens, usual);
    check_experts(tokens);
    return products + 1;
  }

 private:
  [[nodiscard]] bool can_run(const Schedule& schedule) const {
    return !device_.is_cuda() || schedule.pipeline != Pipeline::full_decode || has_cublas();
  }

  [[nodiscard]] std::string name_of(std::int64_t tokens, const std::string& how) const {
    return fmt::format("{} tokens times {}x{} ({})", tokens, rows_, matrix_.info().in_features, how);
  }

  void multiply_into(const Buffer& y, Product product, const Schedule& schedule) {
    product.x = x_.as<Bf16>();
    product.y = y.as<Bf16>();
    make_room(workspace_, workspace_bytes(matrix_.info(), product, schedule, device_), device_);
    rig_.fill(y.span(), bench::kPoisonByte);
    multiply(matrix_.view(), product, schedule, workspace_.span(), rig_.queue());
    rig_.wait();
  }

  void check_plain(std::int64_t tokens, const Schedule& schedule) {
    const std::string name = name_of(tokens, describe(schedule, matrix_.info().layout));
    const std::span<const Bf16> y(y_.as<Bf16>(), tokens * rows_);
    multiply_into(y_, {.tokens = tokens}, schedule);
    require(rig_.worst_error(y, {expected_.as<Expected>(), y.size()}) <= 1, name);
    multiply_into(again_, {.tokens = tokens}, schedule);
    require(rig_.count_differences(y, again_.as<Bf16>()) == 0, "a second run of " + name);
  }

  /// Checks a bias, and then each SwiGLU against the gates and ups that came with that bias.
  int check_epilogues(std::int64_t tokens, const Schedule& schedule) {
    constexpr Epilogue kGated[] = {Epilogue::swiglu, Epilogue::swiglu_eager, Epilogue::swiglu_compiled};
    Product product{.tokens = tokens, .bias = bias_.as<Bf16>()};
    multiply_into(y_, product, schedule);
    const std::vector<Bf16> biased = download<Bf16>(y_, tokens * rows_, rig_);
    bool is_right = true;
    for (std::size_t index = 0; index < biased.size(); ++index) {
      const auto [sum, norm] = host_expected_[index];
      // cuBLAS may round the sum before it adds the bias, so the tolerance is wider by half a step of the sum.
      const Expected expected{sum + to_float(biases_[index % rows_]), norm + 4 * std::abs(sum)};
      is_right &= bench::relative_error(to_float(biased[index]), expected) <= 1;
    }
    require(is_right, name_of(tokens, "with a bias"));

    for (const Epilogue epilogue : kGated) {
      product.epilogue = epilogue;
      multiply_into(y_, product, schedule);
      const std::vector<Bf16> gated = download<Bf16>(y_, tokens * rows_ / 2, rig_);
      for (std::size_t index = 0; index < gated.size(); ++index) {
        const float gate = to_float(biased[2 * index]);
        const float expected = gate / (1 + std::exp(-gate)) * to_float(biased[2 * index + 1]);
        is_right &= std::abs(to_float(gated[index]) - expected) <= 0x1p-6F * std::abs(expected) + 0x1p-100F;
      }
      require(is_right, name_of(tokens, "with SwiGLU"));
    }
    return 1 + std::ssize(kGated);
  }

  /// The matrix is taken as a stack of experts, of which the second gets no token.
  void check_experts(std::int64_t tokens) {
    const auto all = static_cast<std::int32_t>(tokens);
    const std::vector<std::int32_t> token_ends = {all / 5, all / 5, all / 3, all};
    const Buffer ends = upload(token_ends, rig_);
    const std::int64_t height = rows_ / kExperts;
    rig_.fill(y_.span(), bench::kPoisonByte);
    Linear(matrix_.view(), device_)
        .multiply_routed({{ends.as<std::int32_t>(), kExperts}},
                         {.x = padded_x_.as<Bf16>(), .y = y_.as<Bf16>(), .tokens = tokens, .x_stride = x_stride_},
                         rig_.queue());
    const std::vector<Bf16> y = download<Bf16>(y_, tokens * height, rig_);
    bool is_right = true;
    for (std::int64_t token = 0; token < tokens; ++token) {
      const std::int64_t expert = std::ranges::upper_bound(token_ends, token) - token_ends.begin();
      for (std::int64_t row = 0; row < height; ++row) {
        const Expected expected = host_expected_[token * rows_ + expert * height + row];
        is_right &= bench::relative_error(to_float(y[token * height + row]), expected) <= 1;
      }
    }
    require(is_right, name_of(tokens, "as experts"));
  }

  bench::Rig& rig_;
  Device device_;
  std::int64_t rows_;
  std::int64_t x_stride_;
  Buffer dense_;
  PackedMatrix matrix_;
  std::vector<Bf16> biases_;
  Buffer bias_;
  Buffer expected_;
  Buffer y_;
  Buffer again_;
  Buffer x_;
  Buffer padded_x_;
  Buffer workspace_;
  std::vector<Expected> host_expected_;
};

}  // namespace

bool has_cublas() {
  if constexpr (cuda::kBuilt) {
    try {
      return cublas_version() != 0;
    } catch (const Error&) {
      return false;
    }
  }
  return false;
}

std::string check_layout(Layout layout, Device device) {
  using Cases = std::span<const Case>;
  using Counts = std::span<const std::int64_t>;
  const auto rig = bench::make_rig(device, 0);
  check_decoding(layout, *rig);
  const Counts counts = device.is_cuda() ? Counts(kGpuTokens) : Counts(kCpuTokens);
  int products = 0;
  for (const Case& source : device.is_cuda() ? Cases(kGpuCases) : Cases(kCpuCases)) {
    ProductChecks checks(source, layout, counts.back(), *rig);
    for (const std::int64_t tokens : counts) products += checks.run(tokens);
  }
  return fmt::format("all 65,536 patterns decode, and {} products are right{}", products,
                     device.is_cuda() && !has_cublas() ? ". Those that need cuBLAS were left out" : "");
}

}  // namespace welter::cli
