// How pages get into a ring.
#pragma once

#include "kv/cuda/ring.cuh"
#include "kv/ranges.hpp"

namespace welter::cuda {

/// Copies one slice of each of a range's pages to shared memory, in order. It runs a ring's length ahead of the warp.
/// A stage starts at a multiple of `StagePages` in its sequence. For a page that the segment lacks it gets a neighbour.
template <int SliceBytes, int StagePages>
class PageLoader {
 public:
  __device__ PageLoader(const kv::Attention& attention, kv::RangeCursor cursor, int page_slices, int slice)
      : attention_(attention),
        cursor_(cursor),
        slices_(attention.cache.memory + std::int64_t{slice} * SliceBytes),
        page_bytes_(page_slices * SliceBytes) {
    look_up();
  }

  template <class Ring>
  __device__ __forceinline__ void start_next(const Ring& ring, int stage, bool is_read_once) {
    if (next_ >= end_) return ring.skip();
    const std::byte* from[StagePages];
    bool is_missing = false;
#pragma unroll
    for (int index = 0; index < StagePages; ++index) {
      const unsigned page = __shfl_sync(~0U, pages_, next_ + index);
      const bool exists = page < static_cast<unsigned>(attention_.cache.pages);
      is_missing |= !exists;
      from[index] = slices_ + std::uint64_t{exists ? page : 0U} * page_bytes_;
    }
    missing_stages_ = (missing_stages_ & ~(1 << stage)) | int{is_missing} << stage;
    ring.fill(stage, from, is_read_once);
    next_ += StagePages;
    if (next_ >= end_ || (next_ & (simt::kLanes - 1)) < StagePages) look_up();
  }

  /// Whether the block table named a page that does not exist, for this stage.
  [[nodiscard]] __device__ bool is_missing(int stage) const { return (missing_stages_ >> stage & 1) != 0; }

 private:
  /// Each lane reads the number of one of the next pages. That is one turn early, so that no copy waits for it.
  __device__ __forceinline__ void look_up() {
    int skipped = 0;
    while (next_ >= end_) {
      const kv::Segment segment = cursor_.next(attention_);
      if (segment.sequence < 0) return;
      next_ = segment.sequence * attention_.table_pages + segment.first_page;
      end_ = next_ + segment.end_page - segment.first_page;
      skipped = segment.first_page % StagePages;
    }
    const int mine = next_ - skipped + (threadIdx.x - next_ + skipped) % simt::kLanes;
    if (mine < end_ + StagePages - 1)
      pages_ = attention_.block_table[StagePages > 1 ? min(max(mine, next_), end_ - 1) : mine];
    next_ -= skipped;
  }

  const kv::Attention& attention_;
  kv::RangeCursor cursor_;
  const std::byte* slices_;
  unsigned page_bytes_;
  int next_ = 0;  ///< The entries of the block table that are left of the segment.
  int end_ = 0;
  int pages_ = 0;  ///< Entry n is in lane n % 32.
  int missing_stages_ = 0;
};

}  // namespace welter::cuda
