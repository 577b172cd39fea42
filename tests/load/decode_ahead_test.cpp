#include "load/decode_ahead.hpp"

#include <thread>

#include "base/cuda/runtime.hpp"
#include "support/matrices.hpp"
#include "weights/linear/product.hpp"
#include "welter/error.hpp"

namespace welter::testing {
namespace {

using cuda::check;
using Calls = std::vector<int>;

constexpr int kSide = 512;
constexpr int kTokens = 64;
constexpr int kLayers = 6;

/// The last layer is never announced.
const std::vector<Calls> kOrders = {
    {0, 1, 2, 3, 4, 5, 6}, {5, 4, 3, 2, 1, 0}, {0, 2, 4, 6, 1, 3, 5}, {3, 3, 1, 5, 0, 0, 2}, {0}, {}};

enum class Delayed { nothing, products, decoding };

class DecodingAhead : public OnEachDevice {
 protected:
  void SetUp() override {
    OnEachDevice::SetUp();
    if (IsSkipped()) return;
    if (queue.device.is_cuda()) {
      guard_.emplace(queue.device);
      for (cuda::OwnedStream& stream : streams_) stream = cuda::create_stream(cudaStreamNonBlocking);
    }
    main_ = {queue.device, streams_[0].get()};
    constexpr Pipeline kPipelines[] = {Pipeline::full_decode, Pipeline::palette_transcode, Pipeline::exponent_decode};
    for (int layer = 0; layer <= kLayers; ++layer) {
      const PackedView matrix =
          layers_.emplace_back(patchwork(kSide, kSide, layer).pack(Layout::huffman, main_)).view();
      Choice choice{{.pipeline = kPipelines[layer % 3]}, 1 + layer};
      const std::vector<Schedule> candidates = candidate_schedules(matrix.info, kTokens, queue.device);
      EXPECT_FALSE(candidates.empty());
      for (const Schedule& schedule : candidates) {
        if (schedule.pipeline == choice.schedule.pipeline) choice.schedule = schedule;
      }
      if (layer < kLayers) order_.push_back({matrix, choice});
    }
    slots_ = Buffer(DecodeAhead::slot_bytes(order_), queue.device);
    workspace_ = Buffer(std::size_t{40} << 20, queue.device);
    x_.emplace(synthetic_weights("gaussian", kTokens, kSide, 9), main_);
  }

  /// Far longer than any decoding or product here.
  static void stall(cudaStream_t stream) {
    const auto sleep = [](void* /*nothing*/) { std::this_thread::sleep_for(std::chrono::milliseconds(2)); };
    if (stream != nullptr) check(cudaLaunchHostFunc(stream, sleep, nullptr), "stalling a stream");
  }

  /// Room for what each call leaves: a copy of its scratch, then its product.
  [[nodiscard]] OnQueue<Bf16> blank_record() const { return {std::vector<Bf16>((kLayers + 1) * kRecord), main_}; }

  void record_call(int layer, std::span<const std::byte> scratch, Bf16* record) const {
    const auto& [matrix, choice] = order_[layer];
    copy_bytes(scratch.first(scratch_bytes(matrix.info, choice.schedule.pipeline)),
               reinterpret_cast<std::byte*>(record), main_);
    ScheduledProduct(matrix.info, kTokens, choice.schedule, main_.device)
        .multiply_prepared(matrix.data, scratch, {x_->data(), record + kSide * kSide, kTokens}, workspace_.span(),
                           main_);
  }

  [[nodiscard]] std::vector<Bf16> in_one_stream(const Calls& calls) const {
    const OnQueue<Bf16> record = blank_record();
    for (std::size_t call = 0; call < calls.size(); ++call) {
      if (calls[call] == kLayers) continue;
      const auto& [matrix, choice] = order_[calls[call]];
      prepare(matrix, choice.schedule.pipeline, slots_.span(), main_);
      record_call(calls[call], slots_.span(), record.data() + call * kRecord);
    }
    return record.download();
  }

  void run_ahead(const Calls& calls, Delayed delayed, Bf16* record) const {
    if (delayed == Delayed::decoding) stall(streams_[1].get());
    DecodeAhead ahead(order_, slots_.span(), main_, streams_[1].get());
    for (const int layer : calls) {
      if (delayed == Delayed::decoding) stall(streams_[1].get());
      const bool was_ahead = ahead.use(layers_[layer].view(), [&](std::span<const std::byte> scratch, const Schedule&) {
        if (delayed == Delayed::products) stall(streams_[0].get());
        record_call(layer, scratch, record);
      });
      EXPECT_EQ(was_ahead, layer < kLayers);
      record += kRecord;
    }
  }

  static constexpr int kRecord = (kSide + kTokens) * kSide;
  std::optional<cuda::DeviceGuard> guard_;
  std::array<cuda::OwnedStream, 2> streams_;
  Queue main_;
  std::vector<PackedMatrix> layers_;
  std::vector<DecodeAhead::Item> order_;
  Buffer slots_;
  Buffer workspace_;
  std::optional<OnQueue<Bf16>> x_;
};

// A late product would find its slot overwritten, and a late decoding would be read before it is done.
TEST_P(DecodingAhead, GivesEachProductItsOwnMatrixInAnyOrderWhicheverStreamLags) {
  for (const Calls& calls : kOrders) {
    const std::vector<Bf16> expected = in_one_stream(calls);
    for (const Delayed delayed : {Delayed::nothing, Delayed::products, Delayed::decoding}) {
      const OnQueue<Bf16> record = blank_record();
      run_ahead(calls, delayed, record.data());
      EXPECT_TRUE(record.download() == expected)
          << ::testing::PrintToString(calls) << ", delay " << static_cast<int>(delayed);
    }
  }
}

TEST_P(DecodingAhead, LeavesTheSlotsToTheQueueWhenItEnds) {
  const std::vector<Bf16> mine(slots_.size() / sizeof(Bf16), 7);
  const OnQueue source(mine, main_);
  run_ahead({}, Delayed::decoding, nullptr);
  copy_bytes(std::as_bytes(source.span()), slots_.data(), main_);
  synchronize({queue.device, streams_[1].get()});
  copy_bytes(slots_.span(), reinterpret_cast<std::byte*>(source.data()), main_);
  EXPECT_TRUE(source.download() == mine);
  EXPECT_THROW(DecodeAhead(order_, slots_.span().subspan(256), main_, streams_[1].get()), Error);
}

TEST_P(DecodingAhead, ReplaysFromAGraph) {
  if (!queue.device.is_cuda()) GTEST_SKIP() << "graphs are for GPUs";
  for (const Calls& calls : kOrders) {
    const std::vector<Bf16> expected = in_one_stream(calls);
    const OnQueue<Bf16> record = blank_record();
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    check(cudaStreamBeginCapture(streams_[0].get(), cudaStreamCaptureModeGlobal), "starting a capture");
    run_ahead(calls, Delayed::products, record.data());
    check(cudaStreamEndCapture(streams_[0].get(), &graph), "ending a capture");
    check(cudaGraphInstantiate(&executable, graph), "instantiating a graph");
    for (int replay = 0; replay < 2; ++replay) {
      check(cudaGraphLaunch(executable, streams_[0].get()), "replaying a graph");
      EXPECT_TRUE(record.download() == expected) << ::testing::PrintToString(calls);
    }
    cudaGraphExecDestroy(executable);
    cudaGraphDestroy(graph);
  }
}

WELTER_ON_EACH_DEVICE(DecodingAhead);

}  // namespace
}  // namespace welter::testing
