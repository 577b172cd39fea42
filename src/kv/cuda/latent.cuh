// One block's attention over a latent head, whose keys are its values too. A *step* is two pages.
//
// The sums of 16 queries do not fit in one warp's registers, so four warps divide the channels. Each decodes its
// channels once, multiplies them as keys, and transposes them into values. In between, the warps divide the queries
// instead, so that each score's softmax is computed only once:
//
//   decode, Q Kᵀ  -> parts of scores ->  add up, softmax  -> weights ->  P V
//   by channels        (barrier)          by queries        (barrier)    by channels
#pragma once

#include "base/cuda/ptx/ampere.cuh"
#include "kv/cuda/rows.cuh"
#include "kv/ranges.hpp"

namespace welter::cuda {

inline constexpr int kLatentWarps = 4;
inline constexpr int kLatentRows = 2 * kTileQueries;
inline constexpr int kStepPages = 2;
inline constexpr int kStepTokens = kStepPages * kv::kPageTokens;

WELTER_HOST_DEVICE constexpr kv::HeadShape latent_head() { return {kKvLatentSize, 2 * kv::kMostSheetChannels}; }
inline constexpr int kLatentPageBytes = latent_head().slice_bytes();

/// The slabs of a sheet that one warp reads, and the plane into which it expands their corrections.
template <int Slabs>
class SheetPart {
 public:
  static constexpr int kOctets = Slabs * kv::kSlabOctets;
  static constexpr int kPlaneBytes = 4 * kOctets;

  __device__ __forceinline__ SheetPart(kv::Sheet<const std::byte> sheet, int first_slab, std::byte* plane)
      : sheet_(sheet), first_octet_(first_slab * kv::kSlabOctets), plane_(plane) {}

  [[nodiscard]] __device__ __forceinline__ int link() const { return simt::load<int>(sheet_.link); }

  /// This lane's patch.
  [[nodiscard]] __device__ __forceinline__ simt::Word patch() const {
    const int lane = threadIdx.x % simt::kLanes;
    return lane < sheet_.shape.patches() ? simt::load<kv::SheetPatch>(sheet_.patches, lane) : 0;
  }

  /// About half of all sheets have a patch, so there is no branch. A lane without one adds nothing to a word of its
  /// own.
  __device__ __forceinline__ void apply(simt::Word patch) const {
    const simt::Word octet = (patch >> 7) - first_octet_;
    const bool is_mine = patch != 0 && octet < kOctets;
    atomicOr(reinterpret_cast<simt::Word*>(plane_) + (is_mine ? octet : threadIdx.x % simt::kLanes),
             is_mine ? kv::patch_bits(patch) : 0);
  }

  /// Expands the corrections wherever they are, and returns the first token that is lost.
  __device__ __forceinline__ int expand(const kv::OverflowPool& pool) const {
    if (pool.has(link())) {
      kv::copy_plane(pool.plane(link()) + 4 * first_octet_, plane_, kPlaneBytes);
    } else {
      apply(patch());
    }
    return pool.first_lost(link());
  }

  /// Decodes `Count` neighbouring octets of the token `row` + 8 x `half`.
  template <int Count>
  __device__ __forceinline__ void decode(int row, int half, int slab, int octet, kv::Octet (&octets)[Count]) const {
    const int at = kv::SheetShape::of(kv::kSlabChannels).octet_index(row, 0, octet) / Count +
                   (2 * slab + half) * kv::kSlabOctets / 2 / Count;
    const simt::Word bases = kv::spread(simt::load<std::uint8_t>(sheet_.bases, row + 8 * half));
    const auto low = simt::load<simt::Words<2 * Count>>(sheet_.low + 8 * first_octet_, at);
    const auto codes = simt::load<simt::Words<Count>>(sheet_.codes + 4 * first_octet_, at);
    const auto corrections = simt::load<simt::Words<Count>>(plane_, at);
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      octets[index] =
          kv::unpack_octet({{{low[2 * index], low[2 * index + 1]}}, codes[index], corrections[index]}, bases);
    }
  }

 private:
  kv::Sheet<const std::byte> sheet_;
  int first_octet_;
  std::byte* plane_;
};

/// A block's shared memory, but for its ring. Rows are padded so that a warp's accesses fall in distinct banks.
struct alignas(128) LatentScratch {
  static constexpr int kPlaneBytes = kStepPages * SheetPart<2>::kPlaneBytes + SheetPart<1>::kPlaneBytes;

  std::byte planes[kLatentWarps][kPlaneBytes];  ///< They hold zeros between steps.
  float products[kLatentWarps][kLatentRows][kStepTokens + 8];
  simt::Word weights[kLatentRows][kStepTokens / 2 + 4];
  float factors[kLatentRows];  ///< What each row's sums must be multiplied by.
  QueryRow rows[kLatentRows];  ///< They are needed only where a segment starts and ends, and registers are scarce.
};

/// All threads of a block make every call. Lane 4 x `row` + `column` has the queries `row` and `row` + 8, and in each
/// of its warp's two slabs the octets 2 x `column` and the next. In the softmax, eight threads share a query.
class LatentAttention {
  using Word = simt::Word;
  static constexpr int kWarpChannels = latent_head().value_channels / kLatentWarps;
  static constexpr int kOctets = 4;  ///< That a lane has of one token.
  /// A row's peak may lie this far below its largest score. Few steps then have to scale the sums.
  static constexpr float kPeakSlack = 8;

  /// For each eight tokens of a step.
  using Keys = kv::Octet[2 * kStepPages][2][2];
  using Products = float[2 * kStepPages][4];
  /// One octet of both queries, as the operands of two products.
  using Queries = Word[2][4];

 public:
  __device__ __forceinline__ LatentAttention(const kv::Attention& attention, const kv::SequenceView& sequence,
                                             const kv::Segment& segment, int warp, LatentScratch& scratch)
      : attention_(attention),
        scratch_(scratch),
        warp_(warp),
        wanted_(seen_by(sequence, segment, 0, sequence.queries - 1)),
        seen_(seen_by(sequence, segment, own_row().query, own_row().query)) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const QueryRow row = summed_row(side);
      const bool exists = has(sequence, row);
      const Bf16* channels = attention.query(sequence.first_query + (exists ? row.query : 0), row.head);
      const auto load = [&](int channel, Queries& queries) {
        const auto octet = simt::load<kv::Octet>(reinterpret_cast<const std::byte*>(channels + channel));
        // Words that were merely loaded would stay in their four registers, and be moved again for each product.
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) queries[pair / 2][pair % 2 * 2 + side] = exists ? octet[pair] : 0;
      };
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) load(channel_of(octet), queries_[octet]);
      load(latent_head().value_channels + 8 * rotary_octet(), rotary_queries_);
    }
  }

  /// `stage` holds the pages from `position` on. No thread returns before all of them have read it.
  __device__ __forceinline__ void add_step(const std::byte* stage, int position) {
    std::byte* planes = scratch_.planes[warp_];
    const auto sheet = [&](int page, int kind) {
      return latent_head().sheet(stage + place(page) * kLatentPageBytes, kind);
    };
    const int kind = warp_ >= 2 ? 1 : 0;
    const SheetPart<2> wide[] = {{sheet(0, kind), warp_ % 2 * 2, planes},
                                 {sheet(1, kind), warp_ % 2 * 2, planes + SheetPart<2>::kPlaneBytes}};
    const SheetPart<1> rotary(sheet(0, kv::HeadShape::kRotarySheet), 0, planes + 2 * SheetPart<2>::kPlaneBytes);

    int first_lost[] = {kv::kPageTokens, kv::kPageTokens};
    const Word patches[] = {wide[0].patch(), wide[1].patch(), rotary.patch()};
    if ((wide[0].link() | wide[1].link() | rotary.link()) == 0) {
      wide[0].apply(patches[0]);
      wide[1].apply(patches[1]);
      rotary.apply(patches[2]);
    } else {
      const kv::OverflowPool& pool = attention_.cache.pool;
      first_lost[0] = min(wide[0].expand(pool), rotary.expand(pool));
      first_lost[1] = wide[1].expand(pool);
    }
    __syncwarp();

    Keys keys;
    Products products = {};
    multiply_keys(wide, rotary, keys, products);
    if (min(first_lost[0], first_lost[1]) < kv::kPageTokens || !wanted_.has(position) ||
        !wanted_.has(position + kStepTokens - 1)) {
      hide_unwanted(position, first_lost, keys, products);
    }
#pragma unroll
    for (int at = 0; at < 4 * kStepPages; ++at) {
      const int token = place(at / 4) * kv::kPageTokens + at / 2 % 2 * 8 + 2 * column_;
      const float* pair = &products[at / 2][at % 2 * 2];
      *reinterpret_cast<float2*>(&scratch_.products[warp_][row_ + at % 2 * 8][token]) = {pair[0], pair[1]};
    }
    __syncthreads();
    const bool has_new_peak = weigh(position, keys);
    kv::clear_plane(planes, LatentScratch::kPlaneBytes);
    if (__syncthreads_or(has_new_peak)) shrink_sums();
    add_values(keys);
  }

  /// Writes the outputs of a whole sequence.
  __device__ __forceinline__ void write_outputs(int index, bool is_valid) const {
    const kv::SequenceView sequence = attention_.sequence(index);
    const float own_scale = attention_.output_scale(softmax_.peak, total_weight(is_valid), own_row().head);
    __syncthreads();
    if (threadIdx.x % 8 == 0) scratch_.factors[threadIdx.x / 8] = own_scale;
    __syncthreads();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const QueryRow row = summed_row(side);
      if (!has(sequence, row)) continue;
      const float scale = scratch_.factors[row_ + 8 * side];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        float values[8];
#pragma unroll
        for (int at = 0; at < 8; ++at) values[at] = sums_[4 * octet + at / 2][2 * side + at % 2] * scale;
        store_octet(attention_.output(sequence.first_query + row.query, row.head) + channel_of(octet), values);
      }
    }
  }

  __device__ __forceinline__ void write_part(const PartialResults& results, int range, int index, bool is_valid) const {
    const kv::SequenceView sequence = attention_.sequence(index);
    const auto place_of = [&](QueryRow row) {
      return results.row(range, index, row.query * attention_.query_heads + row.head);
    };
    const float2 softmax{softmax_.peak, total_weight(is_valid)};
    if (const QueryRow row = own_row(); has(sequence, row) && threadIdx.x % 8 == 0) {
      *reinterpret_cast<float2*>(place_of(row) + latent_head().value_channels) = softmax;
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const QueryRow row = summed_row(side);
      if (!has(sequence, row)) continue;
      float* out = place_of(row) + warp_ * kWarpChannels + 4 * column_;
#pragma unroll
      for (int quad = 0; quad < 2 * kOctets; ++quad) {
        const float* first = &sums_[2 * quad][2 * side];
        const float* second = &sums_[2 * quad + 1][2 * side];
        *reinterpret_cast<float4*>(out + 16 * quad) = {first[0], first[1], second[0], second[1]};
      }
    }
  }

 private:
  /// Consecutive positions in a sequence.
  struct Tokens {
    int first;
    unsigned count;

    [[nodiscard]] __device__ bool has(int position) const { return static_cast<unsigned>(position - first) < count; }
  };

  /// The tokens of the segment that any of these queries sees.
  [[nodiscard]] __device__ __forceinline__ Tokens seen_by(const kv::SequenceView& sequence, const kv::Segment& segment,
                                                          int first_query, int last_query) const {
    const int first = max(attention_.first_seen(sequence.position(first_query)), segment.first_page * kv::kPageTokens);
    const int end = min(sequence.position(last_query) + 1, segment.end_page * kv::kPageTokens);
    return {first, static_cast<unsigned>(max(end - first, 0))};
  }

  /// The query whose softmax this thread takes part in.
  [[nodiscard]] __device__ __forceinline__ QueryRow own_row() const { return scratch_.rows[threadIdx.x / 8]; }
  [[nodiscard]] __device__ __forceinline__ QueryRow summed_row(int side) const {
    return scratch_.rows[row_ + 8 * side];
  }

  [[nodiscard]] __device__ __forceinline__ bool has(const kv::SequenceView& sequence, QueryRow row) const {
    return row.query < min(sequence.queries, attention_.query_tokens);
  }

  /// Where a warp's first or second page lies in the step. It has half the rotary channels of the first one only.
  [[nodiscard]] __device__ __forceinline__ int place(int page) const { return page ^ warp_ / 2; }
  [[nodiscard]] __device__ __forceinline__ int rotary_octet() const { return warp_ % 2 * 4 + column_; }

  [[nodiscard]] __device__ __forceinline__ int channel_of(int octet) const {
    return warp_ * kWarpChannels + octet / 2 * kv::kSlabChannels + 8 * (2 * column_ + octet % 2);
  }

  __device__ __forceinline__ static void multiply(float (&products)[4], const Queries& queries, const kv::Octet& keys) {
    ptx::mma(products, queries[0], &keys[0]);
    ptx::mma(products, queries[1], &keys[2]);
  }

  __device__ __forceinline__ void multiply_keys(const SheetPart<2> (&wide)[kStepPages], const SheetPart<1>& rotary,
                                                Keys& keys, Products& products) const {
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
#pragma unroll
      for (int group = 0; group < 2 * kStepPages; ++group) {
        auto& octets = keys[group][slab];
        wide[group / 2].decode(row_, group % 2, slab, 2 * column_, octets);
        multiply(products[group], queries_[2 * slab], octets[0]);
        multiply(products[group], queries_[2 * slab + 1], octets[1]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      kv::Octet octets[1];
      rotary.decode(row_, half, 0, rotary_octet(), octets);
      multiply(products[half], rotary_queries_, octets[0]);
    }
  }

  /// A token that no query sees, or that is lost, may hold anything, and 0 x NaN is NaN. So its values become zeros.
  __device__ __forceinline__ void hide_unwanted(int position, const int (&first_lost)[kStepPages], Keys& keys,
                                                Products& products) const {
#pragma unroll
    for (int group = 0; group < 2 * kStepPages; ++group) {
      const int first = group % 2 * 8;
      const bool is_wanted = first + row_ < first_lost[group / 2] &&
                             wanted_.has(position + place(group / 2) * kv::kPageTokens + first + row_);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (!is_wanted) keys[group][octet / 2][octet % 2] = {};
      }
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        if (first + 2 * column_ + at % 2 < first_lost[group / 2]) continue;
        products[group][at] = attention_.cache.hides_losses ? 0 : NAN;
      }
    }
  }

  /// Each word then holds one channel of two tokens. That takes half the instructions of decoding the page again.
  __device__ __forceinline__ static void transpose(int page, Keys& keys) {
#pragma unroll
    for (int at = 0; at < 8 * kOctets; ++at) {
      Word& pair = keys[2 * page + at % 2][at / 16][at / 8 % 2][at / 2 % 4];
      pair = ptx::transposed(pair);
    }
  }

  /// One step of the online softmax, for four tokens of the thread's own row. Each part of it waits for the one before,
  /// so the first page is transposed meanwhile. Returns whether any of the warp's peaks has risen.
  __device__ __forceinline__ bool weigh(int position, Keys& keys) {
    const int row = threadIdx.x / 8;
    const int first = threadIdx.x % 8 * 4;
    float parts[kLatentWarps][4];
#pragma unroll
    for (int warp = 0; warp < kLatentWarps; ++warp) {
      *reinterpret_cast<float4*>(parts[warp]) = *reinterpret_cast<const float4*>(&scratch_.products[warp][row][first]);
    }
    transpose(0, keys);
    float scores[4];
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      scores[at] = (parts[0][at] + parts[1][at] + (parts[2][at] + parts[3][at])) * attention_.product_scale;
    }
    if (attention_.soft_cap != 0) {
#pragma unroll
      for (float& score : scores) score = attention_.capped(score);
    }
#pragma unroll
    for (int at = 0; at < 4; ++at) scores[at] = seen_.has(position + first + at) ? scores[at] : -INFINITY;
    float top = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
    float shrink = 1;
    const bool has_new_peak = __any_sync(~0U, top > softmax_.peak + kPeakSlack);
    if (has_new_peak) {
#pragma unroll
      for (int lanes = 1; lanes < 8; lanes *= 2) top = fmaxf(top, __shfl_xor_sync(~0U, top, lanes));
      const float peak = top > softmax_.peak + kPeakSlack ? top : softmax_.peak;
      shrink = power_of_two(softmax_.peak - peak);
      softmax_ = {peak, softmax_.weight * shrink};
    }
    Word pairs[2];
#pragma unroll
    for (int at = 0; at < 2; ++at) {
      pairs[at] = ptx::round_pair(power_of_two(scores[2 * at] - softmax_.peak),
                                  power_of_two(scores[2 * at + 1] - softmax_.peak));
      // The rounded weights are summed, so that the rounding of one which outweighs all others cancels.
      softmax_.weight += __uint_as_float(pairs[at] << 16) + __uint_as_float(pairs[at] & 0xffff0000);
    }
    *reinterpret_cast<uint2*>(&scratch_.weights[row][first / 2]) = {pairs[0], pairs[1]};
    if (first == 0) scratch_.factors[row] = shrink;
    return has_new_peak;
  }

  __device__ __forceinline__ void shrink_sums() {
    const float shrinks[] = {scratch_.factors[row_], scratch_.factors[row_ + 8]};
#pragma unroll
    for (int at = 0; at < 16 * kOctets; ++at) sums_[at / 4][at % 4] *= shrinks[at % 4 / 2];
  }

  __device__ __forceinline__ void add_values(Keys& values) {
    const int lane = threadIdx.x % simt::kLanes;
    Word weights[kStepPages][4];
#pragma unroll
    for (int page = 0; page < kStepPages; ++page) {
      ptx::load_matrices(weights[page], &scratch_.weights[lane % 16][place(page) * 8 + lane / 16 * 4]);
    }
    transpose(1, values);  // This overlaps the first page's products.
#pragma unroll
    for (int page = 0; page < kStepPages; ++page) {
#pragma unroll
      for (int at = 0; at < 4 * kOctets; ++at) {
        const Word operand[] = {values[2 * page][at / 8][at / 4 % 2][at % 4],
                                values[2 * page + 1][at / 8][at / 4 % 2][at % 4]};
        ptx::mma(sums_[at], weights[page], operand);
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ float total_weight(bool is_valid) const {
    float weight = softmax_.weight;
#pragma unroll
    for (int lanes = 1; lanes < 8; lanes *= 2) weight += __shfl_xor_sync(~0U, weight, lanes);
    return is_valid ? weight : NAN;
  }

  const kv::Attention& attention_;
  LatentScratch& scratch_;
  const int row_ = threadIdx.x % simt::kLanes / 4;
  const int column_ = threadIdx.x % 4;
  const int warp_;
  const Tokens wanted_;  ///< By any of the sequence's queries.
  const Tokens seen_;    ///< By this thread's own row.
  Queries queries_[kOctets];
  Queries rotary_queries_;
  kv::Softmax softmax_;  ///< Of the own row. Its weight is over this thread's tokens alone.
  float sums_[4 * kOctets][4] = {};
};

}  // namespace welter::cuda
