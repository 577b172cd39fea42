// A benchmark is only as honest as its checks, so these hand it products that are wrong.
#include "bench/trials.hpp"

#include <gmock/gmock.h>

#include "bench/cublas_control.hpp"
#include "support/on_device.hpp"
#include "weights/linear/product.hpp"
#include "weights/matrix/decode.hpp"

namespace welter::bench {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr Shape kShape{70, 1000};
constexpr std::int64_t kTokens = 130;  // More than have inputs of their own.

class Bench : public testing::OnEachDevice {
 protected:
  void start(const std::string& kind) {
    options_.device = queue.device;
    rig_ = make_rig(queue.device, 1);
    source_ = synthetic_case(kind, kShape);
    board_.emplace(queue.device);
    results_.emplace(options_, *rig_, *board_);
    trials_.emplace(*rig_, *board_, *results_);
    workload_.emplace(*rig_, source_, Purpose::timing, kTokens, kTokens, false);
    matrix_ = &workload_->pack(Layout::palette);
  }

  void multiply_tokens(const PackedView& matrix, std::int64_t tokens) {
    const Schedule schedule = default_schedule(matrix.info, tokens, queue.device);
    multiply(matrix, workload_->product(tokens), schedule, workspace_.span(), rig_->queue());
  }

  Row timed(const std::function<void(int)>& launch) {
    workspace_ = Buffer(std::size_t{40} << 20, queue.device);
    Trial trial{{}, launch};
    trial.row.source = &source_;
    trial.row.tokens = kTokens;
    trial.row.copies = 1;
    trials_->time_interleaved({&trial, 1}, *workload_, 0);
    return trial.row;
  }

  Options options_;
  Case source_;
  std::unique_ptr<Rig> rig_;
  std::optional<Board> board_;
  std::optional<Results> results_;
  std::optional<Trials> trials_;
  std::optional<Workload> workload_;
  const PackedCopies* matrix_ = nullptr;
  Buffer workspace_;
};

WELTER_ON_EACH_DEVICE(Bench);

TEST_P(Bench, RightProductIsTimedOnEverySeed) {
  start("gaussian");
  const Row row = timed([&](int copy) { multiply_tokens(matrix_->view(copy), kTokens); });
  EXPECT_EQ(row.failure, "");
  EXPECT_EQ(row.samples.size(), 3 * kInputSeeds);
  EXPECT_GT(row.error.value_or(0), 0);
}

TEST_P(Bench, OneWrongSignAmongAllWeightsFails) {
  start("gaussian");
  std::vector<Bf16> weights = source_.load(Purpose::timing);
  *std::ranges::max_element(weights) ^= 0x8000;
  const PackedMatrix wrong =
      testing::HostMatrix{kShape.out_features, kShape.in_features, weights}.pack(Layout::palette, rig_->queue());
  const Row row = timed([&](int) { multiply_tokens(wrong.view(), kTokens); });
  EXPECT_THAT(row.failure, HasSubstr("wrong"));
  EXPECT_FALSE(row.is_timed());

  const Buffer decoded(weights.size() * sizeof(Bf16), queue.device);
  decode(wrong.view(), decoded.as<Bf16>(), rig_->queue());
  EXPECT_EQ(rig_->count_differences({decoded.as<Bf16>(), weights.size()}, workload_->dense(0).data), 1);
}

TEST_P(Bench, UnwrittenLastTokenFailsEvenWhereNanIsRight) {
  start("noise");
  EXPECT_EQ(timed([&](int copy) { multiply_tokens(matrix_->view(copy), kTokens); }).failure, "");
  EXPECT_THAT(timed([&](int copy) { multiply_tokens(matrix_->view(copy), kTokens - 1); }).failure,
              HasSubstr("unwritten"));
}

TEST_P(Bench, ThrowInsideACaptureFailsItsOwnRowAlone) {
  start("gaussian");
  int launches = 0;
  const Row refused = timed([&](int copy) {
    if (++launches == 3) throw Error("refused");
    multiply_tokens(matrix_->view(copy), kTokens);
  });
  EXPECT_EQ(refused.failure, "refused");
  results_->add(refused);
  results_->add(timed([&](int copy) { multiply_tokens(matrix_->view(copy), kTokens); }));
  EXPECT_EQ(results_->failures(), 1);
}

TEST_P(Bench, ShortTurnsTimeTheRightAndFailTheWrongOnAnySeed) {
  start("gaussian");
  workspace_ = Buffer(std::size_t{40} << 20, queue.device);
  const auto right = [&](int copy) { multiply_tokens(matrix_->view(copy), kTokens); };
  // What the first seed's inputs give passes that seed's checks, and no other's.
  const std::span y(reinterpret_cast<std::byte*>(workload_->product(kTokens).y), 2 * kTokens * kShape.out_features);
  const Buffer remembered(y.size(), queue.device);
  right(0);
  copy_bytes(y, remembered.data(), rig_->queue());
  std::vector<Trial> trials = {{{}, [&](int) { copy_bytes(remembered.span(), y.data(), rig_->queue()); }},
                               {{}, right},
                               {{}, [](int) { throw Error("refused"); }}};
  for (Trial& trial : trials) std::tie(trial.row.tokens, trial.row.copies) = std::pair(kTokens, 1);
  trials_->time_in_short_turns(trials, *workload_, 2000, kInputSeeds);
  EXPECT_THAT(trials[0].row.failure, HasSubstr("wrong"));
  EXPECT_EQ(trials[0].row.samples.size(), 1);
  EXPECT_EQ(trials[1].row.failure, "");
  EXPECT_EQ(trials[1].row.samples.size(), kInputSeeds);
  EXPECT_EQ(trials[2].row.failure, "refused");
}

TEST_P(Bench, WorkspaceThatCannotGrowStaysAsItWas) {
  make_room(workspace_, 1000, queue.device);
  const std::byte* before = workspace_.data();
  EXPECT_THROW(make_room(workspace_, 2000, Device::cuda(gpu_count())), Error);
  EXPECT_EQ(workspace_.data(), before);
  EXPECT_EQ(workspace_.size(), 1000);
}

TEST(CublasControl, PadsTokensOnlyWhereThatCanBeFaster) {
  EXPECT_THAT(paddings(1), ElementsAre(1, 8, 16, 32, 64));
  EXPECT_THAT(paddings(33), ElementsAre(33, 40, 64));
  EXPECT_THAT(paddings(64), ElementsAre(64, 128));
  EXPECT_THAT(paddings(1024), ElementsAre(1024));
}

}  // namespace
}  // namespace welter::bench
