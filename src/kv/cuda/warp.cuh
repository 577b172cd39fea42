// One warp's attention over packed pages, which it decodes in registers into the tensor cores' A operand.
#pragma once

#include "base/cuda/ptx/ampere.cuh"
#include "base/cuda/ptx/pairs.cuh"
#include "kv/attention.hpp"

namespace welter::cuda {

inline constexpr int kTileQueries = 8;

/// The queries of a block, which share a key-value head. Row r is head r % group of the sequence's query r / group.
struct QueryRows {
  kv::SequenceView sequence;
  int first_row;
  int first_head;
  int group;

  [[nodiscard]] __device__ int query(int row) const { return (first_row + row) / group; }
  [[nodiscard]] __device__ int head(int row) const { return first_head + (first_row + row) % group; }
  [[nodiscard]] __device__ bool has(int row) const { return query(row) < sequence.queries; }
};

/// Both products are transposed, so that the few queries are their narrow side: scores are K Qᵀ, and sums are Vᵀ Pᵀ.
/// Lane 4 x `row` + `column` has the queries 2 x `column` and the next of each tile, in both. It has their scores for
/// the tokens `row` and `row` + 8, and their sums for octet `row` of each slab.
template <int HeadSize, int Tiles>
class WarpAttention {
  using Word = simt::Word;
  using Sheet = kv::Sheet<const std::byte>;
  static constexpr int kSlabs = HeadSize / kv::kSlabChannels;

 public:
  /// A query's results in shared memory: its sums, its peak and its weight.
  static constexpr int kResultFloats = HeadSize + 2;

  __device__ __forceinline__ WarpAttention(const kv::AttentionJob& job, const QueryRows& rows)
      : job_(job), begin_(job.first_seen(rows.sequence.position(0))), end_(rows.sequence.length) {
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      const int mine = tile * kTileQueries + row_;
      const auto* query =
          reinterpret_cast<const std::byte*>(job.query(rows.sequence.first_query + rows.query(mine), rows.head(mine)));
#pragma unroll
      for (int octet = 0; octet < 2 * kSlabs; ++octet) {
        queries_[tile][octet] = rows.has(mine) ? simt::load<kv::Octet>(query, key_octet(octet)) : kv::Octet{};
      }
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        last_seen_[tile][side] = rows.sequence.position(rows.query(tile * kTileQueries + 2 * column_ + side));
        first_seen_[tile][side] = job.first_seen(last_seen_[tile][side]);
        peaks_[tile][side] = kv::PartialAttention{}.peak;
      }
    }
  }

  /// `head` is one head of the page that starts at `position`. `planes` has room for the corrections of both its
  /// sheets, and holds zeros before and after.
  __device__ __forceinline__ void add_page(const std::byte* head, std::byte* planes, int position) {
    constexpr kv::PageShape kShape{HeadSize};
    const Sheet keys = kShape.sheet(head, 0);
    const Sheet values = kShape.sheet(head, 1);
    std::byte* value_plane = planes + kShape.correction_bytes();
    const int first_lost = min(kv::expand_corrections(keys, kShape, job_.cache.pool, planes),
                               kv::expand_corrections(values, kShape, job_.cache.pool, value_plane));
    __syncwarp();
    float products[Tiles][2][4] = {};
    multiply_keys(keys, planes, products);
    Word weights[Tiles][2];
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) weigh(tile, products[tile], position, first_lost, weights[tile]);
    add_values(values, value_plane, position, first_lost, weights);
    __syncwarp();
    kv::clear_plane(planes, 2 * kShape.correction_bytes());
  }

  __device__ __forceinline__ void write_results(float* results, bool is_valid) const {
#pragma unroll
    for (int query = 0; query < 2 * Tiles; ++query) {
      const int tile = query / 2;
      const int side = query % 2;
      float* result = results + (tile * kTileQueries + 2 * column_ + side) * kResultFloats;
#pragma unroll
      for (int pair = 0; pair < 4 * kSlabs; ++pair) {
        const int channel = pair / 4 * kv::kSlabChannels + 8 * row_ + pair % 4 * 2;
        result[channel] = sums_[tile][pair][side];
        result[channel + 1] = sums_[tile][pair][2 + side];
      }
      float weight = weights_[tile][side];
#pragma unroll
      for (int lanes = 4; lanes < simt::kLanes; lanes *= 2) weight += __shfl_xor_sync(~0U, weight, lanes);
      if (row_ == 0) {
        result[HeadSize] = peaks_[tile][side];
        result[HeadSize + 1] = is_valid ? weight : NAN;
      }
    }
  }

 private:
  /// A lane has two neighbouring octets of each slab of a key. Any order of channels will do that the queries share.
  [[nodiscard]] __device__ __forceinline__ int key_octet(int index) const {
    return index / 2 * 8 + 2 * column_ + index % 2;
  }

  /// Each tile has two accumulators, so that a product need not wait for the one before it.
  __device__ __forceinline__ void multiply_keys(const Sheet& keys, const std::byte* plane,
                                                float (&products)[Tiles][2][4]) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      kv::Octet octets[2][2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int token = row_ + 8 * half;
        const simt::RowPalette palette = kv::palette_from(simt::load<std::uint8_t>(keys.bases, token));
        const int both = (kv::octet_index(row_, 2 * column_) + kv::octet_index(8 * half, 8 * slab)) / 2;
        const auto low = simt::load<simt::Words<4>>(keys.low, both);
        const auto codes = simt::load<simt::Words<2>>(keys.codes, both);
        const auto corrections = simt::load<simt::Words<2>>(plane, both);
        octets[half][0] = kv::unpack_octet({{{low[0], low[1]}}, codes[0], corrections[0]}, palette);
        octets[half][1] = kv::unpack_octet({{{low[2], low[3]}}, codes[1], corrections[1]}, palette);
      }
#pragma unroll
      for (int quad = 0; quad < 4; ++quad) {
        const int octet = quad / 2;
        const int pair = quad % 2 * 2;
        const Word operand[4] = {octets[0][octet][pair], octets[1][octet][pair], octets[0][octet][pair + 1],
                                 octets[1][octet][pair + 1]};
#pragma unroll
        for (int tile = 0; tile < Tiles; ++tile) {
          ptx::mma(products[tile][quad % 2], operand, &queries_[tile][2 * slab + octet][pair]);
        }
      }
    }
  }

  /// One step of the running softmax. `operand` gets the page's weights as the next product takes them.
  __device__ __forceinline__ void weigh(int tile, const float (&products)[2][4], int position, int first_lost,
                                        Word (&operand)[2]) {
    const float lost_score = job_.cache.hides_losses ? -INFINITY : NAN;
    float scores[4];
#pragma unroll
    for (int index = 0; index < 4; ++index) scores[index] = job_.score(products[0][index] + products[1][index]);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int token = row_ + index / 2 * 8;
      const bool is_seen =
          position + token >= first_seen_[tile][index % 2] && position + token <= last_seen_[tile][index % 2];
      scores[index] = !is_seen ? -INFINITY : token < first_lost ? scores[index] : lost_score;
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float peak = fmaxf(peaks_[tile][side], fmaxf(scores[side], scores[2 + side]));
#pragma unroll
      for (int lanes = 4; lanes < simt::kLanes; lanes *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0U, peak, lanes));
      const float shrink = exp2f(peaks_[tile][side] - peak);
      peaks_[tile][side] = peak;
      scores[side] = exp2f(scores[side] - peak);
      scores[2 + side] = exp2f(scores[2 + side] - peak);
      weights_[tile][side] = weights_[tile][side] * shrink + (scores[side] + scores[2 + side]);
#pragma unroll
      for (int pair = 0; pair < 4 * kSlabs; ++pair) {
        sums_[tile][pair][side] *= shrink;
        sums_[tile][pair][2 + side] *= shrink;
      }
    }
    operand[0] = ptx::transposed(ptx::round_pair(scores[0], scores[1]));
    operand[1] = ptx::transposed(ptx::round_pair(scores[2], scores[3]));
  }

  __device__ __forceinline__ void add_values(const Sheet& values, const std::byte* plane, int position, int first_lost,
                                             const Word (&weights)[Tiles][2]) {
    simt::RowPalette palettes[4];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      // A token that no query sees may hold anything, and 0 x NaN is NaN. With a palette of zeros it is finite.
      const int token = 2 * column_ + index % 2 + index / 2 * 8;
      const bool is_wanted = position + token >= begin_ && position + token < end_ && token < first_lost;
      const simt::RowPalette palette = kv::palette_from(simt::load<std::uint8_t>(values.bases, token));
      palettes[index] = {{is_wanted ? palette[0] : 0, is_wanted ? palette[1] : 0}};
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      kv::Octet octets[4];
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int at = kv::octet_index(2 * column_ + index % 2, row_) + kv::octet_index(index / 2 * 8, 8 * slab);
        octets[index] = kv::unpack_octet(kv::load_octet(values, plane, at), palettes[index]);
      }
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const Word operand[4] = {simt::pick_bytes(octets[0][pair], octets[1][pair], 0x5410),
                                 simt::pick_bytes(octets[0][pair], octets[1][pair], 0x7632),
                                 simt::pick_bytes(octets[2][pair], octets[3][pair], 0x5410),
                                 simt::pick_bytes(octets[2][pair], octets[3][pair], 0x7632)};
#pragma unroll
        for (int tile = 0; tile < Tiles; ++tile) ptx::mma(sums_[tile][4 * slab + pair], operand, weights[tile]);
      }
    }
  }

  const kv::AttentionJob& job_;
  const int row_ = threadIdx.x % simt::kLanes / 4;
  const int column_ = threadIdx.x % 4;
  const int begin_;  ///< The tokens that any of the sequence's queries sees.
  const int end_;
  kv::Octet queries_[Tiles][2 * kSlabs];
  int first_seen_[Tiles][2];
  int last_seen_[Tiles][2];
  float peaks_[Tiles][2];
  float weights_[Tiles][2] = {};  ///< Over this lane's tokens alone.
  float sums_[Tiles][4 * kSlabs][4] = {};
};

}  // namespace welter::cuda
