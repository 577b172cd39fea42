// One warp's attention over packed pages, which it decodes in registers into the tensor cores' A operand.
#pragma once

#include "base/cuda/ptx/ampere.cuh"
#include "kv/cuda/part.cuh"
#include "kv/cuda/rows.cuh"

namespace welter::cuda {

/// The rows that a warp has to do with. They are the same for every sequence, so their divisions are done once, and
/// each lane keeps one of them. All lanes call it
/// together.
template <int Tiles>
class WarpRows {
 public:
  __device__ __forceinline__ WarpRows(int first_row, int head, int group)
      : own_(QueryRow::of(first_row + threadIdx.x % (Tiles * kTileQueries), head, group)) {}

  /// The lane holds some channels of this row's query.
  [[nodiscard]] __device__ __forceinline__ QueryRow loaded(int tile) const {
    return row(tile * kTileQueries + threadIdx.x % simt::kLanes / 4);
  }

  /// The lane holds scores and sums for two rows of each tile.
  [[nodiscard]] __device__ __forceinline__ QueryRow scored(int tile, int side) const {
    return row(tile * kTileQueries + threadIdx.x % 4 * 2 + side);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ QueryRow row(int index) const {
    return {__shfl_sync(~0U, own_.query, index), __shfl_sync(~0U, own_.head, index)};
  }

  QueryRow own_;
};

/// The warps of one head are one block. Each has only its own channels' part of a score, so they add them up.
template <int Warps, int Tiles>
class ScoreExchange {
  static_assert(Warps == 1 || Warps == 2);

 public:
  /// Two buffers take turns, so that one barrier for each page is enough.
  static constexpr int kBytes = Warps > 1 ? 2 * Warps* Tiles* simt::kLanes * sizeof(float4) : 0;

  __device__ explicit ScoreExchange(std::byte* memory) : parts_(reinterpret_cast<float4*>(memory)) {}

  /// A sum of two does not depend on their order, so both warps get the same bits.
  __device__ __forceinline__ void add_up(float (&products)[Tiles][4]) {
    if constexpr (Warps > 1) {
      float4* parts = parts_ + turn_ * Tiles * Warps * simt::kLanes;
      turn_ ^= 1;
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const auto& own = products[tile];
        parts[tile * Warps * simt::kLanes + threadIdx.x] = {own[0], own[1], own[2], own[3]};
      }
      __syncthreads();
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const float4 other = parts[tile * Warps * simt::kLanes + (threadIdx.x ^ simt::kLanes)];
        products[tile][0] += other.x;
        products[tile][1] += other.y;
        products[tile][2] += other.z;
        products[tile][3] += other.w;
      }
    }
  }

 private:
  float4* parts_;
  int turn_ = 0;
};

/// Both products are transposed, so that the few queries are their narrow side: scores are K Qᵀ, and sums are Vᵀ Pᵀ.
/// Lane 4 x `row` + `column` has the queries 2 x `column` and the next of each tile, in both. It has their scores for
/// the tokens `row` and `row` + 8, and their sums for octet `row` of each slab.
template <class Part, int Tiles>
class WarpAttention {
  using Word = simt::Word;
  WELTER_HOST_DEVICE static constexpr kv::SheetShape key_shape() { return kv::SheetShape::of(Part::kKeyChannels); }
  WELTER_HOST_DEVICE static constexpr kv::SheetShape value_shape() { return kv::SheetShape::of(Part::kValueChannels); }
  static constexpr int kKeySlabs = key_shape().slabs();
  static constexpr int kValueSlabs = value_shape().slabs();

 public:
  using Exchange = ScoreExchange<Part::kHeadWarps, Tiles>;

  __device__ __forceinline__ WarpAttention(const kv::Attention& attention, const kv::SequenceView& sequence,
                                           const WarpRows<Tiles>& rows, int head_warp)
      : attention_(attention), rows_(rows), length_(sequence.length), first_position_(sequence.position(0)) {
    constexpr kv::SheetShape kKeys = key_shape();
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      const QueryRow mine = rows.loaded(tile);
      const Bf16* channels = attention.query(sequence.first_query + mine.query, mine.head);
      const auto* query = reinterpret_cast<const std::byte*>(channels + head_warp * kKeys.channels);
      // A lane has two neighbouring octets of each slab. Any order of channels will do, if keys and queries agree.
#pragma unroll
      for (int index = 0; index < 2 * kKeySlabs; ++index) {
        const bool exists = has(mine) && 2 * column_ < kKeys.slab_width(index / 2);
        const int octet = index / 2 * 8 + 2 * column_ + index % 2;
        queries_[tile][index] = exists ? simt::load<kv::Octet>(query, octet) : kv::Octet{};
      }
    }
  }

  /// `stage` holds the page that starts at `position`. `planes` has room for the corrections of the warp's part of it,
  /// and holds zeros before and after.
  __device__ __forceinline__ void add_page(const std::byte* stage, std::byte* planes, int position,
                                           Exchange& exchange) {
    const Part part(stage, planes);
    const int first_lost = part.expand(attention_.cache.pool);
    // On most pages every query sees every token, and nothing is lost.
    const bool is_masked = first_lost < kv::kPageTokens || position + kv::kPageTokens > first_position_ + 1 ||
                           position < attention_.first_seen(length_ - 1);
    const Word unwanted = is_masked ? hide_unwanted(part, position, first_lost) : 0;
    __syncwarp();
    float scores[Tiles][4];
    multiply_keys(part.keys, scores);
    if (first_lost < kv::kPageTokens) mark_lost(first_lost, scores);
    exchange.add_up(scores);
    scale(scores);
    if (is_masked) mask(position, scores);
    Word weights[Tiles][2];
    weigh(scores, weights);
    add_values(part.values, unwanted, weights);
    __syncwarp();
    part.clear();
  }

  /// Calls `write(row, softmax, sums)` for each of this lane's queries. `sums(scale, store)` then calls
  /// `store(channel, values)` for each of the lane's octets of the warp's values.
  template <class Write>
  __device__ __forceinline__ void for_each_result(const Write& write) const {
#pragma unroll
    for (int query = 0; query < 2 * Tiles; ++query) {
      const int tile = query / 2;
      const int side = query % 2;
      kv::Softmax softmax = softmaxes_[tile][side];
#pragma unroll
      for (int lanes = 4; lanes < simt::kLanes; lanes *= 2) {
        softmax.weight += __shfl_xor_sync(~0U, softmax.weight, lanes);
      }
      const QueryRow row = rows_.scored(tile, side);
      if (!has(row)) continue;
      write(row, softmax, [&](float scale, const auto& store) {
#pragma unroll
        for (int slab = 0; slab < kValueSlabs; ++slab) {
          float values[8];
#pragma unroll
          for (int at = 0; at < 8; ++at) values[at] = sums_[tile][4 * slab + at / 2][at % 2 * 2 + side] * scale;
          if (row_ < value_shape().slab_width(slab)) store(slab * kv::kSlabChannels + 8 * row_, values);
        }
      });
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool has(QueryRow row) const {
    return row.query < min(length_ - first_position_, attention_.query_tokens);
  }

  /// A token that no query sees, or that is lost, may hold anything, and 0 x NaN is NaN. Without its corrections and
  /// its base it is finite. This returns a bit for each such token, and clears its corrections in a sheet of values.
  __device__ __forceinline__ Word hide_unwanted(const Part& part, int position, int first_lost) const {
    const int token = threadIdx.x % kv::kPageTokens;
    const bool is_unwanted =
        position + token < attention_.first_seen(first_position_) || position + token >= length_ || token >= first_lost;
    __syncwarp();
#pragma unroll
    for (int slab = 0; slab < kValueSlabs; ++slab) {
#pragma unroll
      for (int octet = 0; octet < value_shape().slab_width(slab); octet += 2) {
        const int both = value_shape().octet_index(token, slab, octet) / 2;
        if (is_unwanted) simt::store(part.values.plane, both, simt::Words<2>{});
      }
    }
    return __ballot_sync(~0U, is_unwanted);
  }

  __device__ __forceinline__ void multiply_keys(const ExpandedSheet& keys, float (&products)[Tiles][4]) const {
    // Each tile has two accumulators, so that a product need not wait for the one before it.
    float chains[Tiles][2][4] = {};
#pragma unroll
    for (int slab = 0; slab < kKeySlabs; ++slab) {
      // Past the end of a narrow slab the queries are zeros, and any key is finite without base or corrections.
      const bool exists = keys.shape.slab_width(slab) == 8 || 2 * column_ < keys.shape.slab_width(slab);
      kv::Octet octets[2][2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Word bases = exists ? kv::spread(simt::load<std::uint8_t>(keys.bases, row_ + 8 * half)) : 0;
        const int both = (keys.shape.octet_index(row_, slab, exists ? 2 * column_ : 0) >> 1) +
                         4 * half * keys.shape.slab_width(slab);
        const auto low = simt::load<simt::Words<4>>(keys.low, both);
        const auto codes = simt::load<simt::Words<2>>(keys.codes, both);
        const auto corrections = exists ? simt::load<simt::Words<2>>(keys.plane, both) : simt::Words<2>{};
        octets[half][0] = kv::unpack_octet({{{low[0], low[1]}}, codes[0], corrections[0]}, bases);
        octets[half][1] = kv::unpack_octet({{{low[2], low[3]}}, codes[1], corrections[1]}, bases);
      }
#pragma unroll
      for (int quad = 0; quad < 4; ++quad) {
        const int octet = quad / 2;
        const int pair = quad % 2 * 2;
        const Word operand[4] = {octets[0][octet][pair], octets[1][octet][pair], octets[0][octet][pair + 1],
                                 octets[1][octet][pair + 1]};
#pragma unroll
        for (int tile = 0; tile < Tiles; ++tile) {
          ptx::mma(chains[tile][quad % 2], operand, &queries_[tile][2 * slab + octet][pair]);
        }
      }
    }
#pragma unroll
    for (int at = 0; at < 4 * Tiles; ++at) {
      const auto& chain = chains[at / 4];
      products[at / 4][at % 4] = chain[0][at % 4] + chain[1][at % 4];
    }
  }

  /// The token in the page that an element of a tile of scores belongs to.
  [[nodiscard]] __device__ __forceinline__ int token_at(int element) const { return row_ + element % 4 / 2 * 8; }

  __device__ __forceinline__ void mark_lost(int first_lost, float (&products)[Tiles][4]) const {
#pragma unroll
    for (int at = 0; at < 4 * Tiles; ++at) {
      if (token_at(at) >= first_lost) products[at / 4][at % 4] = attention_.cache.hides_losses ? 0 : NAN;
    }
  }

  __device__ __forceinline__ void scale(float (&scores)[Tiles][4]) const {
#pragma unroll
    for (int at = 0; at < 4 * Tiles; ++at) scores[at / 4][at % 4] *= attention_.product_scale;
    if (attention_.soft_cap == 0) return;
#pragma unroll
    for (int at = 0; at < 4 * Tiles; ++at) scores[at / 4][at % 4] = attention_.capped(scores[at / 4][at % 4]);
  }

  __device__ __forceinline__ void mask(int position, float (&scores)[Tiles][4]) const {
    const auto window = attention_.window > 0 ? static_cast<unsigned>(attention_.window) : 1U << 31;
#pragma unroll
    for (int query = 0; query < 2 * Tiles; ++query) {
      const int own_position = first_position_ + rows_.scored(query / 2, query % 2).query;
#pragma unroll
      for (int at = query % 2; at < 4; at += 2) {
        // A later token's age is negative, and so larger than any window when it is read as unsigned.
        const int age = own_position - (position + token_at(at));
        if (static_cast<unsigned>(age) >= window) scores[query / 2][at] = -INFINITY;
      }
    }
  }

  /// One step of the online softmax. `operands` gets the page's weights as the next product takes them.
  __device__ __forceinline__ void weigh(const float (&scores)[Tiles][4], Word (&operands)[Tiles][2]) {
    bool has_new_peak = false;
#pragma unroll
    for (int at = 0; at < 4 * Tiles; ++at) has_new_peak |= scores[at / 4][at % 4] > softmaxes_[at / 4][at % 2].peak;
    if (__any_sync(~0U, has_new_peak)) raise_peaks(scores);  // After the first pages, this is rare.
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      float weights[4];
#pragma unroll
      for (int at = 0; at < 4; ++at) weights[at] = power_of_two(scores[tile][at] - softmaxes_[tile][at % 2].peak);
#pragma unroll
      for (int side = 0; side < 2; ++side) softmaxes_[tile][side].weight += weights[side] + weights[2 + side];
      operands[tile][0] = ptx::transposed(ptx::round_pair(weights[0], weights[1]));
      operands[tile][1] = ptx::transposed(ptx::round_pair(weights[2], weights[3]));
    }
  }

  __device__ __forceinline__ void raise_peaks(const float (&scores)[Tiles][4]) {
#pragma unroll
    for (int query = 0; query < 2 * Tiles; ++query) {
      const int tile = query / 2;
      const int side = query % 2;
      kv::Softmax& softmax = softmaxes_[tile][side];
      float peak = fmaxf(softmax.peak, fmaxf(scores[tile][side], scores[tile][2 + side]));
#pragma unroll
      for (int lanes = 4; lanes < simt::kLanes; lanes *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0U, peak, lanes));
      const float shrink = power_of_two(softmax.peak - peak);
      softmax = {peak, softmax.weight * shrink};
#pragma unroll
      for (int pair = 0; pair < 4 * kValueSlabs; ++pair) {
        sums_[tile][pair][side] *= shrink;
        sums_[tile][pair][2 + side] *= shrink;
      }
    }
  }

  __device__ __forceinline__ void add_values(const ExpandedSheet& values, Word unwanted,
                                             const Word (&weights)[Tiles][2]) {
    Word bases[4];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int offset = index % 2 + index / 2 * 8;
      const bool is_wanted = (unwanted >> 2 * column_ & 1 << offset) == 0;
      bases[index] = is_wanted ? kv::spread(simt::load<std::uint8_t>(values.bases, 2 * column_ + offset)) : 0;
    }
#pragma unroll
    for (int slab = 0; slab < kValueSlabs; ++slab) {
      // Past the end of a narrow slab a lane reads the last octet again, and its sums are never written.
      const int width = values.shape.slab_width(slab);
      const int octet = width == 8 ? row_ : min(row_, width - 1);
      kv::Octet octets[4];
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int at = values.shape.octet_index(2 * column_ + index % 2, slab, octet) + index / 2 * 8 * width;
        octets[index] = kv::unpack_octet(kv::load_octet(values, values.plane, at), bases[index]);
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

  const kv::Attention& attention_;
  const WarpRows<Tiles>& rows_;
  const int row_ = threadIdx.x % simt::kLanes / 4;
  const int column_ = threadIdx.x % 4;
  const int length_;
  const int first_position_;  ///< The position of the sequence's first query.
  kv::Octet queries_[Tiles][2 * kKeySlabs];
  kv::Softmax softmaxes_[Tiles][2];  ///< Each weight is over this lane's tokens alone.
  float sums_[Tiles][4 * kValueSlabs][4] = {};
};

}  // namespace welter::cuda
