// One matrix on the device, in every layout under test, with inputs and the outputs that they should give.
#pragma once

#include <array>
#include <deque>
#include <span>
#include <vector>

#include "cases.hpp"
#include "rig.hpp"
#include "welter/linear.hpp"

namespace welter::bench {

inline constexpr int kInputSeeds = 3;
inline constexpr std::size_t kFewestCopies = 5;

/// Equal copies of some bytes. Products use them in turn, so that none finds its weights in the cache.
class Copies {
 public:
  Copies() = default;
  /// Makes at least five copies, which together are over four times the cache. Without `rotate` it makes only one.
  Copies(Rig& rig, std::span<const std::byte> original, bool rotate);

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] std::span<const std::byte> operator[](int copy) const {
    return memory_.span().subspan(copy * stride_bytes_, bytes_);
  }

 private:
  std::size_t bytes_ = 0;
  std::size_t stride_bytes_ = 0;
  int count_ = 0;
  Buffer memory_;
};

struct PackedCopies {
  MatrixInfo info;
  Copies copies;
  Device device;
  double encode_microseconds = 0;

  [[nodiscard]] PackedView view(int copy) const { return {info, copies[copy].data()}; }
  [[nodiscard]] Linear linear(int copy, Mode mode) const { return {view(copy), device, {.mode = mode}}; }
};

class Workload {
 public:
  /// Products of up to `most_tokens` are checked; x and y have room for `padded_tokens`.
  Workload(Rig& rig, const Case& source, Purpose purpose, std::int64_t most_tokens, std::int64_t padded_tokens,
           bool rotate);

  /// Encodes the matrix. The result lives as long as the workload.
  const PackedCopies& pack(Layout layout);

  [[nodiscard]] const Copies& plain() const { return plain_; }
  [[nodiscard]] DenseView dense(int copy) const;
  [[nodiscard]] Product product(std::int64_t tokens) const { return {x_.as<Bf16>(), y_.as<Bf16>(), tokens}; }
  [[nodiscard]] int input_seeds() const { return static_cast<int>(inputs_.size()); }

  /// Puts the inputs of one seed in x, where recorded products read them.
  void use_inputs(int seed);
  void poison_outputs(std::int64_t tokens);
  float worst_error(std::int64_t tokens);

 private:
  struct Inputs {
    Buffer x;
    Buffer expected;
  };

  Rig& rig_;
  Shape shape_;
  bool rotate_;
  std::int64_t distinct_tokens_;
  Copies plain_;
  std::deque<PackedCopies> packed_;
  std::vector<Inputs> inputs_;
  int seed_ = -1;
  Buffer x_;
  Buffer y_;
};

}  // namespace welter::bench
