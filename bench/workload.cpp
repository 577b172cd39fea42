#include "workload.hpp"

#include <algorithm>
#include <chrono>

#include "base/synthetic.hpp"

namespace welter::bench {
namespace {

/// Under about half a megabyte, a matrix would need more copies than are worth a graph's nodes. Rows say so.
constexpr std::size_t kMostCopies = 512;
constexpr std::size_t kCopyAlignment = 256;
/// Longer inputs repeat, which keeps the reference cheap. The period is prime, so a misplaced tile still shows.
constexpr std::int64_t kMostDistinctTokens = 127;
constexpr std::uint64_t kFirstInputSeed = 100;
/// An encoding that is quicker than this may be mostly the cost of a first call, and is timed again.
constexpr double kQuickEncodeMicroseconds = 100'000;

Buffer upload(Rig& rig, const std::vector<Bf16>& values) {
  Buffer buffer(values.size() * sizeof(Bf16), rig.queue().device);
  copy_bytes(std::as_bytes(std::span(values)), buffer.data(), rig.queue());
  rig.wait();
  return buffer;
}

}  // namespace

Copies::Copies(Rig& rig, std::span<const std::byte> original, bool rotate)
    : bytes_(original.size()),
      stride_bytes_(round_up(bytes_, kCopyAlignment)),
      count_(rotate ? static_cast<int>(std::clamp(4 * rig.cache_bytes() / bytes_ + 1, kFewestCopies, kMostCopies)) : 1),
      memory_(count_ * stride_bytes_, rig.queue().device) {
  copy_bytes(original, memory_.data(), rig.queue());
  for (int copy = 1; copy < count_; ++copy) copy_bytes((*this)[0], memory_.data() + copy * stride_bytes_, rig.queue());
  rig.wait();
}

Workload::Workload(Rig& rig, const Case& source, Purpose purpose, std::int64_t most_tokens, std::int64_t padded_tokens,
                   bool rotate)
    : rig_(rig),
      shape_(source.shape),
      rotate_(rotate),
      distinct_tokens_(std::min(most_tokens, kMostDistinctTokens)),
      x_(padded_tokens * shape_.in_features * sizeof(Bf16), rig.queue().device),
      y_(padded_tokens * shape_.out_features * sizeof(Bf16), rig.queue().device) {
  const std::vector<Bf16> weights = source.load(purpose);
  plain_ = Copies(rig, std::as_bytes(std::span(weights)), rotate);
  const int seeds = purpose == Purpose::timing ? kInputSeeds : 1;
  const std::uint64_t first_seed = kFirstInputSeed + (purpose == Purpose::timing ? 0 : kInputSeeds);
  for (int seed = 0; seed < seeds; ++seed) {
    Inputs inputs{upload(rig, synthetic_weights("gaussian", distinct_tokens_, shape_.in_features, first_seed + seed)),
                  Buffer(distinct_tokens_ * shape_.out_features * sizeof(Expected), rig.queue().device)};
    rig.reference(dense(0), inputs.x.as<Bf16>(), distinct_tokens_, inputs.expected.as<Expected>());
    inputs_.push_back(std::move(inputs));
  }
  use_inputs(0);
  rig.wait();
}

const PackedCopies& Workload::pack(Layout layout) {
  using Clock = std::chrono::steady_clock;
  Buffer memory;
  MatrixInfo info;
  const auto timed_encode = [&] {
    const auto start = Clock::now();
    const auto allocate = [&](std::size_t bytes) {
      if (memory.size() != bytes) memory = Buffer(bytes, rig_.queue().device);
      return memory.data();
    };
    info = encode(dense(0), layout, LayoutPolicy::forced, allocate, rig_.queue()).info;
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
  };
  double microseconds = timed_encode();
  if (microseconds < kQuickEncodeMicroseconds) microseconds = timed_encode();
  packed_.push_back({info, Copies(rig_, memory.span(), rotate_), rig_.queue().device, microseconds});
  return packed_.back();
}

DenseView Workload::dense(int copy) const {
  return {reinterpret_cast<const Bf16*>(plain_[copy].data()), shape_.out_features, shape_.in_features};
}

void Workload::use_inputs(int seed) {
  if (seed == seed_) return;
  const std::span<const std::byte> period = inputs_[seed].x.span();
  for (std::size_t start = 0; start < x_.size(); start += period.size()) {
    copy_bytes(period.first(std::min(period.size(), x_.size() - start)), x_.data() + start, rig_.queue());
  }
  seed_ = seed;
}

void Workload::poison_outputs(std::int64_t tokens) {
  rig_.fill(y_.span().first(tokens * shape_.out_features * sizeof(Bf16)), kPoisonByte);
}

float Workload::worst_error(std::int64_t tokens) {
  return rig_.worst_error(
      std::span(y_.as<const Bf16>(), tokens * shape_.out_features),
      std::span(inputs_[seed_].expected.as<const Expected>(), distinct_tokens_ * shape_.out_features));
}

}  // namespace welter::bench
