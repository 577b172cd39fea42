#include "welter/linear.hpp"

#include <thread>

#include "load/budget.hpp"
#include "load/merge.hpp"
#include "support/checkpoints.hpp"
#include "support/matrices.hpp"

namespace welter::testing {
namespace {

using LinearLayer = OnEachDevice;
using LinearOnGpu = GpuTest;
WELTER_ON_EACH_DEVICE(LinearLayer);

Linear linear_of(const HostMatrix& matrix, Layout layout, const Queue& queue, LinearOptions options = {}) {
  const OnQueue weights(matrix.values, queue);
  return {DenseView{weights.data(), matrix.out_features, matrix.in_features}, layout, queue, std::move(options)};
}

std::vector<Bf16> product_of(const Linear& linear, const std::vector<Bf16>& x, std::int64_t tokens,
                             const Queue& queue) {
  const OnQueue input(x, queue);
  const OnQueue output(std::vector<Bf16>(tokens * linear.out_features()), queue);
  const Product product{input.data(), output.data(), tokens};
  const Buffer workspace(linear.workspace_bytes(tokens), queue.device);
  linear.multiply(product, workspace.span(), queue);
  return output.download();
}

TEST_P(LinearLayer, GivesATokenTheSameBitsInEveryBatchIfAsked) {
  const std::int64_t width = GetParam() ? 4096 : 512;
  const std::int64_t most_tokens = GetParam() ? 4096 : 64;
  const std::vector<Bf16> x = synthetic_weights("heavy", most_tokens, width, 2);
  for (const Layout layout : {Layout::palette, Layout::huffman}) {
    for (const Epilogue epilogue : {Epilogue::none, Epilogue::swiglu}) {
      const Linear linear = linear_of(matrix_of("gaussian", width, width), layout, queue,
                                      {.epilogue = epilogue, .mode = Mode::batch_invariant});
      const std::vector<Bf16> all = product_of(linear, x, most_tokens, queue);
      for (const std::int64_t tokens : {1, 7, 64, 300}) {
        if (tokens >= most_tokens) break;
        const std::vector<Bf16> some = product_of(linear, x, tokens, queue);
        EXPECT_TRUE(std::equal(some.begin(), some.end(), all.begin())) << tokens << " tokens";
      }
    }
  }
}

TEST_P(LinearLayer, MultipliesAsBeforeWhenDescribedAsASuccessor) {
  const Linear plain = linear_of(matrix_of("gaussian", 256, 512), Layout::palette, queue);
  const Linear patched = linear_of(matrix_of("outliers", 256, 512), Layout::palette, queue);
  const MatrixInfo grown = successor(plain.info(), patched.info());
  const MatrixInfo shrunk = successor(grown, plain.info());
  EXPECT_FALSE(is_launched_alike(plain.info(), grown));
  EXPECT_TRUE(is_launched_alike(grown, shrunk));

  const std::vector<Bf16> x = synthetic_weights("heavy", 5, 512, 2);
  const auto in_one_order = [&](const MatrixInfo& info, const Linear& bytes) {
    return product_of({{info, bytes.view().data}, queue.device, {.mode = Mode::batch_invariant}}, x, 5, queue);
  };
  EXPECT_EQ(in_one_order(grown, patched), in_one_order(patched.info(), patched));
  EXPECT_EQ(in_one_order(shrunk, plain), in_one_order(plain.info(), plain));
}

TEST_P(LinearLayer, KeepsItsBytesForItsCopies) {
  const HostMatrix source = matrix_of("gaussian", 128, 256);
  std::optional<Linear> original = linear_of(source, Layout::huffman, queue);
  const Linear copy = *original;
  original.reset();
  const OnQueue weights(std::vector<Bf16>(source.values.size()), queue);
  copy.decode(weights.data(), queue);
  EXPECT_EQ(weights.download(), source.values);
}

TEST_P(LinearLayer, TakesWhatABudgetCountsForIt) {
  for (const std::int64_t rows : {8, 256}) {
    const HostMatrix source = matrix_of("gaussian", rows, 4096);
    const OnQueue weights(source.values, queue);
    const DenseView view{weights.data(), rows, 4096};
    const MatrixInfo info = Linear(view, Layout::palette, queue).info();
    EXPECT_EQ(info.layout, rows == 8 ? Layout::dense : Layout::palette);
    EXPECT_EQ(resident_bytes(view, Layout::palette, Unpacked::dense, queue), info.packed_bytes);
    EXPECT_EQ(resident_bytes(view, Layout::palette, Unpacked::plain, queue),
              rows == 8 ? 2 * rows * 4096 : info.packed_bytes);
  }
}

TEST_P(LinearLayer, IsExactByATableOnlyForTheProductsInIt) {
  const auto table = std::make_shared<ExactSchedules>();
  const Linear linear =
      linear_of(matrix_of("gaussian", 256, 256), Layout::palette, queue, {.mode = Mode::exact, .exact = table});
  table->set(4, false, 1);
  table->set(5, false, 0);
  table->set(6, false, 3);  // More parts than tiles.
  const Buffer memory(4096, queue.device);
  const Bf16* x = memory.as<Bf16>();
  EXPECT_EQ(linear.schedule({.x = x, .tokens = 4}).pipeline, Pipeline::direct);
  for (const Product& other : {Product{.x = x, .tokens = 3}, Product{.x = x, .tokens = 5}, Product{.x = x, .tokens = 6},
                               Product{.x = x + 8, .tokens = 4}, Product{.x = x, .tokens = 4, .bias = x},
                               Product{.x = x, .tokens = 4, .x_stride = 512}}) {
    EXPECT_EQ(linear.schedule(other).pipeline, Pipeline::full_decode);
  }
}

TEST_P(LinearLayer, SeesEachChangeToItsTableAtOnce) {
  const auto table = std::make_shared<ExactSchedules>();
  const Linear linear =
      linear_of(matrix_of("gaussian", 256, 256), Layout::palette, queue, {.mode = Mode::exact, .exact = table});
  const Buffer memory(4096, queue.device);
  const Product plain{.tokens = 4};
  const Product biased{.tokens = 4, .bias = memory.as<Bf16>()};
  EXPECT_EQ(linear.schedule(plain).pipeline, Pipeline::full_decode);
  table->set(4, false, 1);
  EXPECT_EQ(linear.schedule(plain).pipeline, Pipeline::direct);
  EXPECT_EQ(linear.schedule(biased).pipeline, Pipeline::full_decode);
  table->set(4, true, 1);
  EXPECT_EQ(linear.schedule(biased).pipeline, Pipeline::direct);
  table->set(4, true, 0);
  EXPECT_EQ(linear.schedule(biased).pipeline, Pipeline::full_decode);
}

TEST_P(LinearLayer, GivesEachThreadTheScheduleOfItsOwnTokenCount) {
  const auto table = std::make_shared<ExactSchedules>();
  const Linear linear =
      linear_of(matrix_of("gaussian", 256, 256), Layout::palette, queue, {.mode = Mode::exact, .exact = table});
  for (int tokens = 1; tokens <= 4; ++tokens) table->set(tokens, false, tokens % 2);
  std::atomic<int> wrong = 0;
  std::vector<std::jthread> threads;
  for (int tokens = 1; tokens <= 4; ++tokens) {
    threads.emplace_back([&, tokens] {
      const Pipeline expected = tokens % 2 == 1 ? Pipeline::direct : Pipeline::full_decode;
      for (int call = 0; call < 20000; ++call) wrong += linear.schedule({.tokens = tokens}).pipeline != expected;
    });
  }
  threads.clear();
  EXPECT_EQ(wrong, 0);
}

TEST_P(LinearLayer, RefusesSizesThatWouldWrapAround) {
  const Linear linear = linear_of(matrix_of("gaussian", 128, 256), Layout::palette, queue);
  for (const Product& product : {Product{.tokens = INT64_MAX}, Product{.tokens = 3, .x_stride = INT64_MAX},
                                 Product{.tokens = 1 << 20, .y_stride = std::int64_t{1} << 44}}) {
    EXPECT_FAILS(linear.multiply(product, {}, queue), "do not fit in memory");
    EXPECT_FAILS(static_cast<void>(linear.workspace_bytes(product)), "do not fit in memory");
  }
  EXPECT_FAILS(linear.multiply({.tokens = 2, .x_stride = -256}, {}, queue), "shorter than");
}

TEST(Merging, StacksOrInterleavesRows) {
  using Heights = std::vector<std::int64_t>;
  EXPECT_EQ(place_parts(Heights{8, 2, 2}, false), (std::vector<PartRows>{{0, 8, 1}, {8, 2, 1}, {10, 2, 1}}));
  EXPECT_EQ(place_parts(Heights{5, 5}, true), (std::vector<PartRows>{{0, 5, 2}, {1, 5, 2}}));
  EXPECT_FAILS(place_parts(Heights{5, 4}, true), "cannot be interleaved");
}

TEST_F(LinearOnGpu, FollowsItsSchedulersLatestPlan) {
  const auto scheduler = std::make_shared<Scheduler>(queue.device);
  const Linear linear = linear_of(matrix_of("gaussian", 256, 256), Layout::huffman, queue, {.scheduler = scheduler});
  const Schedule by_rule = linear.schedule({.tokens = 4});
  EXPECT_TRUE(by_rule.pdl);

  Plan plan;
  plan.choices[PlanKey::of(linear.info(), 4)] = {{.pipeline = Pipeline::full_decode}, 0};
  scheduler->follow(plan);
  EXPECT_EQ(linear.schedule({.tokens = 4}).pipeline, Pipeline::full_decode);

  plan.choices.begin()->second.decode_multiprocessors = 16;
  scheduler->follow(plan);
  EXPECT_EQ(linear.schedule({.tokens = 4}), by_rule);
  EXPECT_EQ(linear.ahead(4), plan.choices.begin()->second);
}

}  // namespace
}  // namespace welter::testing
