#include <algorithm>
#include <deque>
#include <numeric>

#include "load/budget.hpp"
#include "load/forecast.hpp"
#include "load/ring.hpp"
#include "load/streamed_linear.hpp"
#include "support/floats.hpp"
#include "support/matrices.hpp"
#include "welter/error.hpp"

namespace welter::testing {
namespace {

/// Stands for a stream. Its first step runs when the test says so, unless that step returns false and so waits.
using Steps = std::deque<std::function<bool()>>;

Steps& steps_of(const Queue& queue) { return *static_cast<Steps*>(queue.stream); }

class LateEvent {
 public:
  void record(const Queue& queue) {
    is_reached_ = std::make_shared<bool>(false);
    steps_of(queue).emplace_back([flag = is_reached_] { return *flag = true; });
  }
  void hold_back(const Queue& queue) const {
    if (is_reached_) steps_of(queue).emplace_back([flag = is_reached_] { return *flag; });
  }

 private:
  std::shared_ptr<bool> is_reached_;
};

TEST(Ring, GivesEachReaderItsOwnBytesHoweverTheQueuesLag) {
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    std::mt19937_64 random(seed);
    std::array<Steps, 3> streams;  // The side stream, and two of readers.
    std::vector<std::byte> memory(300 + random() % 3000);
    std::vector<std::size_t> sizes(1 + random() % 12);
    for (std::size_t& size : sizes) size = 1 + random() % (memory.size() / (1 + random() % 6));
    Ring<LateEvent> ring(memory, {Device::cpu(), streams.data()});
    const auto filling = [](std::size_t key) {
      return [key](std::span<std::byte> slot, const Queue& side) {
        steps_of(side).emplace_back([=] { return std::ranges::fill(slot, std::byte(key + 1)), true; });
      };
    };

    int right_reads = 0;
    constexpr int kReads = 60;
    for (std::size_t read = 0, key = 0; read < kReads; ++read) {
      key = (random() % 4 == 0 ? random() : key + 1) % sizes.size();
      const Queue queue{Device::cpu(), &streams[1 + random() % 2]};
      const std::span slot = ring.take(key, sizes[key], filling(key), queue);
      ASSERT_TRUE(slot.size() == sizes[key] && slot.data() + slot.size() <= memory.data() + memory.size());
      ASSERT_EQ((slot.data() - memory.data()) % kSlotAlignment, 0U);
      steps_of(queue).emplace_back([=, &right_reads] {
        right_reads += static_cast<int>(std::ranges::count(slot, std::byte(key + 1)) == std::ssize(slot));
        return true;
      });
      ring.release(queue);
      std::size_t next = ((ring.slots() > 0 ? ring.latest() : key) + 1) % sizes.size();
      while (ring.start(next, sizes[next], filling(next))) next = (next + 1) % sizes.size();
    }

    // One stream runs whenever it can, and the others only now and then.
    for (int idle = 0; idle < 100; ++idle) {
      for (Steps* steps : {&streams[seed % 3], &streams[random() % 3]}) {
        for (bool goes_on = true; goes_on && !steps->empty() && steps->front()(); idle = 0) {
          steps->pop_front();
          goes_on = steps == &streams[seed % 3];
        }
      }
    }
    ASSERT_EQ(right_reads, kReads) << "seed " << seed;
  }
}

TEST(Forecast, KnowsAnyOrderAfterTwoPassesEvenIfItGoesBackAgain) {
  for (std::uint64_t seed = 0; seed < 50; ++seed) {
    std::mt19937_64 random(seed);
    std::vector<Forecast::Key> order(3 + random() % 20);
    std::iota(order.begin(), order.end(), 1);
    Forecast forecast;
    for (const Forecast::Key key : order) forecast.add(key);
    EXPECT_EQ(forecast.after({}), 1U);
    std::ranges::shuffle(order, random);
    if (const std::vector forward = order; seed % 2 == 1) order.insert(order.end(), forward.rbegin(), forward.rend());
    for (int pass = 0; pass < 3; ++pass) {
      for (const Forecast::Key key : order) {
        EXPECT_TRUE(pass < 2 || forecast.after(forecast.position()) == key) << "seed " << seed;
        forecast.observe(key);
      }
    }
    forecast.remove(order[0]);
    EXPECT_NE(forecast.after(forecast.position()), order[0]);
  }
}

TEST(ChooseStreamed, FitsAnyBudgetAndStreamsLittleMoreThanItMust) {
  for (std::uint64_t seed = 0; seed < 500; ++seed) {
    std::mt19937_64 random(seed);
    std::vector<MatrixSizes> matrices(1 + random() % 60);
    std::int64_t total = 0;
    std::int64_t largest = 0;
    for (MatrixSizes& matrix : matrices) {
      const auto bytes = static_cast<std::int64_t>(1000 + random() % 100'000);
      matrix = {bytes + 100, bytes, random() % 10 != 0, random() % 10 == 0};
      total += bytes;
      largest = std::max(largest, bytes);
    }
    const auto budget = static_cast<std::int64_t>(500 + random() % (total * 5 / 4));
    const auto [is_streamed, ring] = choose_streamed(matrices, 500, budget);
    std::int64_t used = 500 + ring;
    for (std::size_t at = 0; at < matrices.size(); ++at) used += is_streamed[at] ? 0 : matrices[at].huffman_bytes;
    EXPECT_LE(used, budget) << "seed " << seed;
    EXPECT_GT(used, std::min(budget - largest, total + 499)) << "seed " << seed;
  }
  EXPECT_THROW(choose_streamed({}, 500, 499), Error);
}

TEST(ChooseStreamed, TakesEmbeddingsFirstAndSpreadsTheRestButKeepsAHead) {
  std::vector<MatrixSizes> matrices(42, {1024, 1024});
  matrices.front() = {8192, 8192, false};
  matrices.back() = {8192, 8192};
  const auto [is_streamed, ring] = choose_streamed(matrices, 0, 8192 + 34 * 1024);
  EXPECT_EQ(ring, 4 * 1024);
  for (int at = 0; at < 42; ++at) EXPECT_EQ(is_streamed[at], at == 0 || (at % 4 == 1 && at != 41)) << at;
}

using Streaming = OnEachDevice;

TEST_P(Streaming, CopiesWeightsInAnyOrderThroughARingOfAnySize) {
  std::mt19937_64 random(1);
  std::vector<ByteVector> originals(18);
  for (ByteVector& original : originals) original = noise(1 + random() % 200'000, random());
  for (const std::size_t ring_bytes : {0, 100'000, 3'000'000}) {
    const Buffer ring(ring_bytes, queue.device);
    const auto streamer = std::make_shared<Streamer>(ring.span(), queue.device);
    std::deque<StreamedWeight> weights;
    for (const ByteVector& original : originals) weights.emplace_back(streamer, original, queue);
    for (std::size_t use = 0, at = 0; use < 50; ++use) {
      at = (random() % 3 == 0 ? random() : at + 1) % weights.size();
      const Buffer own(weights[at].slot_bytes(), queue.device);
      const std::byte* slot = weights[at].take(queue);
      ASSERT_EQ(slot != nullptr, own.size() <= ring_bytes);
      if (slot == nullptr) weights[at].fill(own.data(), queue);
      ByteVector values(originals[at].size());
      copy_bytes({slot != nullptr ? slot : own.data(), values.size()}, values.data(), queue);
      if (slot != nullptr) {
        EXPECT_EQ(weights[0].take(queue), nullptr);
        weights[at].release(queue);
      }
      synchronize(queue);
      EXPECT_TRUE(values == originals[at]) << at << " through " << ring_bytes;
      if (use % 10 == 9) weights.pop_back();
    }
  }
}

TEST_P(Streaming, GivesAStreamedProductTheBitsOfAResidentOne) {
  constexpr int kTokens = 5;
  const Buffer ring(200'000, queue.device);
  const auto streamer = std::make_shared<Streamer>(ring.span(), queue.device);
  const OnQueue x(synthetic_weights("gaussian", kTokens, 256, 9), queue);
  std::deque<Linear> resident;
  std::deque<StreamedLinear> streamed;
  for (const int rows : {128, 256, 1024, 64, 192}) {  // The third is larger than the ring.
    const OnQueue weights(synthetic_weights("gaussian", rows, 256, rows), queue);
    streamed.emplace_back(resident.emplace_back(DenseView{weights.data(), rows, 256}, Layout::huffman, queue), streamer,
                          queue);
  }
  for (const int at : {0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 3, 3, 0, 4}) {
    const auto output_of = [&](const auto& layer) {
      const OnQueue y(std::vector<Bf16>(kTokens * resident[at].out_features()), queue);
      const Product product{x.data(), y.data(), kTokens};
      const Buffer workspace(layer.workspace_bytes(product), queue.device);
      layer.multiply(product, workspace.span(), queue);
      return y.download();
    };
    EXPECT_TRUE(output_of(streamed[at]) == output_of(resident[at])) << at;
  }
  EXPECT_THROW(streamed[0].multiply({x.data(), x.data(), 1}, {}, queue), Error);
}

WELTER_ON_EACH_DEVICE(Streaming);

}  // namespace
}  // namespace welter::testing
