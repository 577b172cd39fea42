#include "weights/linear/product.hpp"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <map>

#include "support/matrices.hpp"
#include "support/reference.hpp"
#include "weights/cuda/sm80/tile.hpp"
#include "weights/cuda/sm90/widths.hpp"
#include "weights/schedule/sm90_experts.hpp"
#include "welter/error.hpp"

namespace welter::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

/// What y holds before a product. It must survive wherever no output belongs.
constexpr Bf16 kUntouched = 0x7b7b;
constexpr Bf16 kNan = 0x7fc0;

/// Every width of tile in every kernel, with each way to divide the work, and then every other pipeline.
std::vector<Schedule> schedules_to_test(const MatrixInfo& matrix, std::int64_t tokens, Device device) {
  std::vector schedules{default_schedule(matrix, tokens, device)};
  if (!device.is_cuda()) return schedules;
  const auto add = [&](const Schedule& schedule) {
    if (pipeline_applies(matrix.layout, schedule.pipeline) && !objection_to(matrix, schedule, scheduled_gpu(device))) {
      schedules.push_back(schedule);
    }
  };
  for (const Kernel kernel : {Kernel::mma, Kernel::wgmma}) {
    const cuda::WgmmaWidths widths = cuda::wgmma_widths(matrix.layout);
    for (int tile_tokens = cuda::kMinTileTokens; tile_tokens <= widths.most; tile_tokens += cuda::kMinTileTokens) {
      const int most_rows = 64 * widths.most_consumers(tile_tokens);
      add({Pipeline::direct, kernel, tile_tokens, most_rows, 1, 2, 2, false, 2});
      add({Pipeline::direct, kernel, tile_tokens, 64, 2, 2, 2});
      add({Pipeline::direct, kernel, tile_tokens, 64, kStreamK, 2, 3, false, 2});
      add({Pipeline::direct, kernel, tile_tokens, 64, 1, 5, 2});
      add({Pipeline::direct, kernel, tile_tokens, 64, 8, 3, 4});
      add({Pipeline::direct, kernel, tile_tokens, most_rows, 3, 2, 3});
      add({Pipeline::direct, kernel, tile_tokens, 128, tile_tokens % 16 == 0 ? 3 : 8, 2, 3, false, 0, true, true});
      add({Pipeline::direct, kernel, tile_tokens, 128, 1, 2, 3, false, 3, true});
      add({Pipeline::direct, kernel, tile_tokens, 128, 1, 2, 3, true, 0});
      add({Pipeline::direct, kernel, tile_tokens, most_rows, 1, 2, 4, true, 2});
      add({Pipeline::direct, kernel, tile_tokens, most_rows, kStreamK, 2, 4, false, 7});
      add({Pipeline::direct, kernel, tile_tokens, 64, kStreamK, 3, 3, false, 500, true});
      add({Pipeline::direct, kernel, tile_tokens, 128, kStreamK, 2, 3, true, 6});
    }
    add({Pipeline::direct, kernel, 8, 128, 11, 2, 4});
    add({Pipeline::direct, kernel, 32, 64, 16, 2, 4});
    for (const int split : {1, 2, 16}) add({Pipeline::direct, kernel, 32, 64, split, 2, 4, false, 0, false, true});
    add({Pipeline::exponent_decode, kernel, 32, 128, 1, 2, 4});
    add({Pipeline::palette_transcode, kernel, 32, 128, 1, 2, 4});
  }
  for (int tile_tokens = cuda::kMinTileTokens; tile_tokens <= cuda::sm80::kWidestMmaTile;
       tile_tokens += cuda::kMinTileTokens) {
    const cuda::sm80::MmaTile tile{matrix.layout, tile_tokens};
    const int most_rows = 64 * tile.most_consumers();
    const int fewest_rows = cuda::is_wide(tile_tokens) ? most_rows : 64;
    add({Pipeline::direct, Kernel::mma, tile_tokens, most_rows, 1, 1, 0, false, 2});
    add({Pipeline::direct, Kernel::mma, tile_tokens, fewest_rows, 1, 1});
    add({Pipeline::direct, Kernel::mma, tile_tokens, fewest_rows, 8, 1});
    add({Pipeline::direct, Kernel::mma, tile_tokens, std::max(fewest_rows, std::min(most_rows, 192)), 3, 1});
    add({Pipeline::direct, Kernel::mma, tile_tokens, fewest_rows, kStreamK, 1, 0, false, 3});
    add({Pipeline::direct, Kernel::mma, tile_tokens, most_rows, kStreamK, 1, 0, false, 500});
  }
  add({Pipeline::exponent_decode, Kernel::mma, 32, 128, 1, 2});
  add({Pipeline::palette_transcode, Kernel::mma, 128, 256, 1, 1});
  schedules.push_back({Pipeline::full_decode});
  EXPECT_GT(schedules.size(), 2) << "the GPU refuses nearly every schedule, so little would be tested";
  return schedules;
}

struct Case {
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  std::int64_t tokens = 0;
  bool has_bias = false;
  Epilogue epilogue = Epilogue::none;
  std::int64_t padding = 0;  // Values before the first token and between tokens, in x and in y.
  std::vector<std::int32_t> token_ends{};

  [[nodiscard]] std::int64_t group_rows() const {
    return out_features / std::max<std::int64_t>(std::ssize(token_ends), 1);
  }
  [[nodiscard]] std::int64_t width() const { return is_gated(epilogue) ? group_rows() / 2 : group_rows(); }
  [[nodiscard]] std::int64_t x_stride() const { return in_features + padding; }
  [[nodiscard]] std::int64_t y_stride() const { return width() + padding; }
};

/// Tokens of ordinary size, with NaN wherever a product must not read.
std::vector<Bf16> activations(const Case& test) {
  std::vector<Bf16> x = synthetic_weights("gaussian", test.tokens, test.x_stride(), 5);
  for (std::size_t index = 0; index < x.size(); ++index) {
    x[index] = std::cmp_less(index % test.x_stride(), test.padding) ? kNan : to_bf16(64 * to_float(x[index]));
  }
  return x;
}

std::vector<Expected> expected_outputs(const Case& test, const HostMatrix& weights, const std::vector<Bf16>& x,
                                       const std::vector<Bf16>& bias, bool by_cublas) {
  std::vector<Expected> y((test.tokens + 1) * test.y_stride(), {to_float(kUntouched), 0});
  const std::int64_t routed = test.token_ends.empty() ? test.tokens : test.token_ends.back();
#pragma omp parallel for
  for (std::int64_t token = 0; token < routed; ++token) {
    const std::int64_t expert = std::ranges::upper_bound(test.token_ends, token) - test.token_ends.begin();
    const auto output = [&](std::int64_t row) {
      row += expert * test.group_rows();
      return expected_output(weights, row, &x[token * test.x_stride() + test.padding], test.has_bias ? bias[row] : 0,
                             by_cublas);
    };
    for (std::int64_t column = 0; column < test.width(); ++column) {
      y[token * test.y_stride() + test.padding + column] =
          is_gated(test.epilogue) ? expected_swiglu(output(2 * column), output(2 * column + 1)) : output(column);
    }
  }
  return y;
}

/// The choice of the mma kernel, and every tile of Hopper's.
std::vector<Schedule> grouped_schedules_to_test(const MatrixInfo& experts, const Case& test, Device device) {
  if (!device.is_cuda()) return {};
  const GemmProblem problem{experts, test.tokens, scheduled_gpu(device), static_cast<int>(test.token_ends.size())};
  std::vector schedules = experts_schedules(problem);
  schedules.push_back(sm80().grouped_schedule(problem));
  return schedules;
}

class Multiply : public OnEachDevice {
 protected:
  /// Runs `product`, whose y is still to be set, into an array of `y_size` at `y_offset`.
  [[nodiscard]] std::vector<Bf16> run(const PackedView& matrix, Product product, const Schedule& schedule,
                                      std::size_t y_size, std::int64_t y_offset = 0) const {
    const OnQueue y(std::vector(y_size, kUntouched), queue);
    product.y = y.data() + y_offset;
    const Buffer workspace(workspace_bytes(matrix.info, product, schedule, queue.device), queue.device);
    multiply(matrix, product, schedule, workspace.span(), queue);
    return y.download();
  }

  void expect_agreement(const Case& test) const {
    const HostMatrix weights = matrix_of("outliers", test.out_features, test.in_features);
    const std::vector<Bf16> x = activations(test);
    const std::vector<Bf16> bias = synthetic_weights("heavy", 1, test.out_features, 9);
    const std::vector<Expected> expected = expected_outputs(test, weights, x, bias, false);
    const std::vector<Expected> from_cublas = expected_outputs(test, weights, x, bias, true);
    const OnQueue device_x(x, queue);
    const OnQueue device_bias(bias, queue);
    Product product{device_x.data() + test.padding,
                    nullptr,
                    test.tokens,
                    test.has_bias ? device_bias.data() : nullptr,
                    test.x_stride(),
                    test.y_stride(),
                    test.epilogue};
    for (const Layout layout : kLayouts) {
      SCOPED_TRACE(
          fmt::format("{}x{} {}, {} tokens", test.out_features, test.in_features, layout_name(layout), test.tokens));
      const PackedMatrix packed = weights.pack(layout, queue);
      if (!test.token_ends.empty()) {
        expect_experts_agree(test, packed.view(), product, x, expected, {});
        for (const Schedule& schedule : grouped_schedules_to_test(packed.info(), test, queue.device)) {
          expect_experts_agree(test, packed.view(), product, x, expected, schedule);
        }
        continue;
      }
      for (const Schedule& schedule : schedules_to_test(packed.info(), test.tokens, queue.device)) {
        EXPECT_TRUE(agrees(run(packed.view(), product, schedule, expected.size(), test.padding),
                           schedule.pipeline == Pipeline::full_decode ? from_cublas : expected))
            << describe(schedule, layout);
      }
    }
  }

  /// With the tokens in order, and then gathered from an x that holds them backwards, by a product under PDL.
  void expect_experts_agree(const Case& test, const PackedView& experts, Product product, const std::vector<Bf16>& x,
                            const std::vector<Expected>& expected, const std::optional<Schedule>& schedule) const {
    SCOPED_TRACE(schedule ? describe(*schedule, experts.info.layout) : "the rule's schedule");
    std::vector<std::int32_t> backwards;
    std::vector<Bf16> reversed;
    for (auto token = static_cast<std::int32_t>(test.tokens) - 1; token >= 0; --token) {
      backwards.push_back(token);
      std::copy_n(&x[token * test.x_stride()], test.x_stride(), std::back_inserter(reversed));
    }
    const OnQueue token_ends(test.token_ends, queue);
    const OnQueue sources(backwards, queue);
    const OnQueue scattered(reversed, queue);
    const OnQueue y(std::vector(expected.size(), kUntouched), queue);
    const OnQueue gathered_y(std::vector(expected.size(), kUntouched), queue);
    product.y = y.data() + test.padding;
    multiply_routed(experts, {token_ends.span()}, product, queue, schedule);
    product.x = scattered.data() + test.padding;
    product.y = gathered_y.data() + test.padding;
    multiply_routed(experts, {token_ends.span(), sources.data(), test.tokens, true}, product, queue, schedule);
    EXPECT_TRUE(agrees(y.download(), expected));
    EXPECT_TRUE(agrees(gathered_y.download(), expected));
  }

  /// Multiplying by identity columns adds one weight to zeros, so only the sign of a zero may change.
  void expect_weights_back(HostMatrix weights) const {
    // An infinity or a NaN would spread along its row, as it does in any product.
    std::ranges::replace_if(
        weights.values, [](Bf16 value) { return !std::isfinite(to_float(value)); }, Bf16{0});
    const std::int64_t side = weights.in_features;
    std::vector<Bf16> identity(side * side);
    std::vector<Expected> expected(weights.values.size());
    for (std::int64_t column = 0; column < side; ++column) {
      identity[column * side + column] = to_bf16(1);
      for (std::int64_t row = 0; row < weights.out_features; ++row) {
        expected[column * weights.out_features + row].value = to_float(weights.values[row * side + column]);
      }
    }
    const OnQueue x(identity, queue);
    for (const Layout layout : kLayouts) {
      const PackedMatrix packed = weights.pack(layout, queue);
      for (const Schedule& schedule : schedules_to_test(packed.info(), side, queue.device)) {
        EXPECT_TRUE(agrees(run(packed.view(), {x.data(), nullptr, side}, schedule, expected.size()), expected))
            << describe(schedule, layout);
      }
    }
  }
};
WELTER_ON_EACH_DEVICE(Multiply);

TEST_P(Multiply, ByIdentityColumnsReturnsEveryKindOfWeights) {
  for (const std::string_view kind : kWeightKinds) {
    SCOPED_TRACE(kind);
    expect_weights_back(matrix_of(kind, 130, 440));
  }
}

TEST_P(Multiply, ByIdentityColumnsReturnsCodedAndVerbatimStripsSideBySide) {
  expect_weights_back(patchwork(300, 392, 1));
}

TEST_P(Multiply, AgreesWithFloat64AtEachTokenCount) {
  for (const int tokens : {1, 3, 8, 17, 65, 300}) expect_agreement({192, 1024, tokens, tokens % 2 == 1});
}

TEST_P(Multiply, AgreesWithFloat64WhereBlocksTakeManyItems) {
  expect_agreement({1096, 440, 650, true});
  expect_agreement({1104, 392, 333, true, Epilogue::swiglu, 8});
}

TEST_P(Multiply, AgreesWithFloat64WhenRingsGoRoundManyTimes) { expect_agreement({520, 2752, 9, true}); }

TEST_P(Multiply, AgreesWithFloat64PastThirtyTwoTilesOfColumns) { expect_agreement({70, 8500, 3}); }

TEST_P(Multiply, AgreesWithFloat64OnOddShapes) {
  expect_agreement({1, 1, 1, true});
  expect_agreement({1, 1, 5});
  expect_agreement({1000, 1001, 1});
  expect_agreement({257, 1001, 33, true});
  expect_agreement({67, 64, 2100});
}

TEST_P(Multiply, HonoursStridesAndLeavesTheGapsAlone) {
  for (const int padding : {1, 8}) expect_agreement({130, 392, 11, true, Epilogue::none, padding});
}

TEST_P(Multiply, GatesEachEvenRowByTheNext) {
  expect_agreement({202, 392, 1, false, Epilogue::swiglu});
  expect_agreement({202, 392, 140, true, Epilogue::swiglu, 3});
  expect_agreement({202, 392, 140, true, Epilogue::swiglu_eager, 3});
  expect_agreement({208, 392, 330, false, Epilogue::swiglu_compiled});
}

TEST_P(Multiply, GatesWithEachRoundingWhereWarpgroupsRelayTheSums) {
  for (const Epilogue epilogue : {Epilogue::swiglu, Epilogue::swiglu_eager, Epilogue::swiglu_compiled}) {
    expect_agreement({66, 2112, 9, true, epilogue});
  }
}

TEST_P(Multiply, SendsEachTokenToItsExpert) {
  expect_agreement({4 * 128, 512, 9, true, Epilogue::none, 0, {0, 4, 4, 9}});
  expect_agreement({3 * 75, 200, 400, true, Epilogue::none, 8, {1, 330, 390}});
  expect_agreement({3 * 74, 1024, 6, false, Epilogue::swiglu, 0, {2, 2, 6}});
  expect_agreement({2 * 64, 128, 4, false, Epilogue::none, 0, {0, 0}});
  expect_agreement({3 * 1024, 256, 1500, true, Epilogue::none, 0, {331, 339, 1497}});
  expect_agreement({3 * 1024, 256, 1500, false, Epilogue::swiglu, 8, {331, 339, 1497}});
  std::vector<std::int32_t> many(70);
  for (int expert = 0; expert < 70; ++expert) many[expert] = expert / 9;
  expect_agreement({70 * 64, 256, 7, false, Epilogue::none, 0, many});
}

TEST_P(Multiply, GivesExpertsEveryWidthOfTile) {
  for (const std::vector<std::int32_t>& counts :
       {std::vector{3, 0, 9, 1, 2},
        {40, 0, 0, 1, 0, 0, 0},
        {70, 3, 0, 0, 0, 1},
        {1, 32, 33, 0, 64, 65, 96, 97, 128, 129, 161, 193, 225, 256, 257, 600}}) {
    std::vector<std::int32_t> ends;
    std::partial_sum(counts.begin(), counts.end(), std::back_inserter(ends));
    expect_agreement({128 * std::ssize(ends), 296, ends.back() + 2, true, Epilogue::none, 8, ends});
  }
}

TEST_P(Multiply, GivesEachBlockManyExpertsInTurn) {
  for (const int most_tokens : {5, 150}) {
    std::vector<std::int32_t> ends;
    for (int expert = 0, end = 0; expert < 300; ++expert) ends.push_back(end += expert * 37 % most_tokens);
    expect_agreement({300 * 130, 128, ends.back(), false, Epilogue::swiglu, 0, ends});
  }
}

TEST_P(Multiply, GivesTheSameBitsEveryTime) {
  const Case test{640, 2048, 20};
  const OnQueue x(activations(test), queue);
  const PackedMatrix packed = matrix_of("heavy", 640, 2048).pack(Layout::huffman, queue);
  for (const Schedule& schedule : schedules_to_test(packed.info(), 20, queue.device)) {
    const auto outputs = [&] { return run(packed.view(), {x.data(), nullptr, 20}, schedule, std::size_t{640} * 20); };
    EXPECT_TRUE(outputs() == outputs()) << describe(schedule, Layout::huffman);
  }
}

// The exact and the batch-invariant modes rest on this.
TEST_P(Multiply, GivesTheSameBitsWithEveryTileThatAddsInAsManyParts) {
  const Case test{200, 2624, 330};
  const OnQueue x(activations(test), queue);
  const PackedMatrix packed = matrix_of("heavy", 200, 2624).pack(Layout::palette, queue);
  const auto outputs = [&](const Schedule& schedule) {
    return run(packed.view(), {x.data(), nullptr, 330}, schedule, std::size_t{200} * 330);
  };
  std::map<std::pair<Kernel, int>, std::vector<Bf16>> by_parts;
  for (const Schedule& schedule : schedules_to_test(packed.info(), 330, queue.device)) {
    if (schedule.pipeline != Pipeline::direct) continue;
    if (schedule.split == kStreamK && !configure_launch(packed.info(), 330, 0, schedule).partition.chained) continue;
    const int parts = std::max(schedule.split, 1);
    const Schedule by_rule = schedule_in_parts(packed.info(), 330, parts, queue.device).value();
    const std::pair kind(schedule.kernel, parts);
    if (!by_parts.contains(kind)) by_parts[kind] = outputs(schedule.kernel == by_rule.kernel ? by_rule : schedule);
    EXPECT_TRUE(outputs(schedule) == by_parts[kind]) << describe(schedule, Layout::palette);
  }
  EXPECT_GE(by_parts.size(), queue.device.is_cuda() ? 4 : 1);
}

TEST_P(Multiply, DoesNothingForNoTokens) {
  const PackedMatrix packed = matrix_of("gaussian", 8, 8).pack(Layout::palette, queue);
  EXPECT_THAT(run(packed.view(), {}, default_schedule(packed.info(), 0, queue.device), 8), ::testing::Each(kUntouched));
}

TEST_P(Multiply, NamesWhatIsWrongWithAProduct) {
  const PackedMatrix packed = matrix_of("gaussian", 9, 8).pack(Layout::palette, queue);
  const auto expect_refusal = [&](const Product& product, const char* cause) {
    EXPECT_THAT([&] { multiply(packed.view(), product, default_schedule(packed.info(), 2, queue.device), {}, queue); },
                ThrowsMessage<Error>(HasSubstr(cause)));
  };
  expect_refusal({.tokens = -1}, "not -1");
  expect_refusal({.tokens = 2, .x_stride = 7}, "strides");
  expect_refusal({.tokens = 2, .epilogue = Epilogue::swiglu}, "in pairs");
  if (queue.device.is_cuda()) expect_refusal({.tokens = 2, .x_stride = 9}, "the workspace has 0 bytes");
  const std::vector<std::int32_t> token_ends{1, 2};
  EXPECT_THAT([&] { multiply_routed(packed.view(), {token_ends}, {.tokens = 2}, queue); },
              ThrowsMessage<Error>(HasSubstr("9 rows do not divide among 2")));
  if (queue.device.is_cuda()) return;
  EXPECT_THAT(([&] {
                multiply_routed(packed.view(), {std::vector{2}, token_ends.data(), 2}, {.tokens = 2}, queue);
              }),
              ThrowsMessage<Error>(HasSubstr("not among the 2 of x")));
}

}  // namespace
}  // namespace welter::testing
