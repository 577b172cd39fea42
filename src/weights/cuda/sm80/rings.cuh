// The rings of the mma.sync kernel in shared memory, and the copies that fill them. A copy is cut into *pieces* of
// one instruction each, which the main loop spreads among its products. A *stage* holds one column of tiles, first its
// activations and then its planes, and is named by its offset from the first stage.
//
// A step outside the block's work is filled with zeros, so the main loop needs no branch at either end. Zeros in the
// planes decode to finite weights in every layout, and those vanish against the zero activations.
#pragma once

#include <utility>

#include "base/cuda/ptx/ampere.cuh"
#include "weights/cuda/gemm/fragments.cuh"
#include "weights/cuda/gemm/work.cuh"
#include "weights/cuda/sm80/tile.hpp"

namespace welter::cuda::sm80 {

using namespace layout;

using Chunk = Words<kChunkBytes / sizeof(Word)>;

/// Returns the same value, but hides that from the compiler. Before the main loop, this makes it keep the result and
/// not compute it again in every step. In a rare case, this stops it from preparing what follows in registers of the
/// loop.
template <class T>
__device__ __forceinline__ T kept(T value) {
  return __shfl_xor_sync(~0U, value, 0);
}

extern __shared__ __align__(1024) std::byte block_memory[];

/// A place in shared memory, which takes one register.
struct Place {
  int offset;

  __device__ Place operator+(int bytes) const { return {offset + bytes}; }
  __device__ std::byte* pointer() const { return block_memory + offset; }

  /// Starts copying a chunk here, of which all but the first `bytes` are zeros.
  __device__ __forceinline__ void fill_if(bool wanted, const void* from, int bytes = kChunkBytes) const {
    ptx::copy_async_if(wanted, static_cast<Word>(__cvta_generic_to_shared(block_memory)) + offset, from, bytes);
  }
};

/// Each token has 128 bytes in a step. Its chunks are swizzled, so that eight tokens spread over all banks.
template <int Tokens>
class ActivationRing {
  static constexpr int kStepChunks = kStepColumns / kChunkColumns;
  static constexpr int kStepBytes = Tokens * kTokenStepBytes;
  /// Only the threads that every block has take part, so that the pieces are known when the kernel is compiled.
  static constexpr int kPieceTokens =
      std::min(MmaTile{Tokens}.fewest_consumers() * MmaTile{Tokens}.consumer_threads() / kStepChunks, Tokens);

 public:
  static constexpr int kPieces = Tokens / kPieceTokens;
  /// One `ldmatrix` reads two fragments. They are 16 tokens of one slice, or in the narrowest tile two slices.
  static constexpr int kReads = kStepSlices * Tokens / 16;

  /// Writes where each token starts in x to shared memory, so a barrier must come before the first copy. An absent
  /// token repeats the last one, and its outputs are never stored.
  __device__ __forceinline__ ActivationRing(const GemmArguments& arguments, const Work& work)
      : x_(reinterpret_cast<const Chunk*>(arguments.x)),
        starts_{static_cast<int>(row() % kPieceTokens * kPaddedPieces * sizeof(Word))},
        written_{arguments.shared.activations + swizzled(row(), chunk())},
        read_{kept(arguments.shared.activations + read_offset())} {
    const int end_column = min(arguments.matrix.geometry.in_features, work.end_step * kStepColumns);
    columns_ = end_column - chunk() * kChunkColumns;
    if (const unsigned token = threadIdx.x; token < Tokens) {
      const Word source = arguments.groups.source_of(min(work.first_token + token, work.end_token - 1));
      store<Word>(block_memory, token % kPieceTokens * kPaddedPieces + token / kPieceTokens,
                  source * static_cast<Word>(arguments.x_stride / kChunkColumns));
    }
  }

  /// One thread's share of copying a step.
  struct Copy {
    Place first;
    const Chunk* x;
    int columns;  ///< From the thread's chunk to the end of the work.

    __device__ Place to(int piece) const { return first + piece * kPieceTokens * kTokenStepBytes; }
    __device__ const Chunk* from(Word start) const { return x + start; }
    __device__ bool is_ragged() const { return columns > 0 && columns < kChunkColumns; }
  };

  __device__ __forceinline__ Copy plan(int tile, int step, int stage) const {
    const int index = tile * kTileSteps + step;
    const Chunk* from = x_ + static_cast<Word>(index * kStepChunks + chunk());
    asm("" : "+l"(from));  // Otherwise the compiler adds the step's offset to every piece.
    return {written_ + stage + step * kStepBytes, from, columns_ - index * kStepColumns};
  }

  /// Starts these pieces. They leave out a *ragged* chunk, in which a token ends.
  template <int First, int End>
  __device__ __forceinline__ void start(const Copy& copy) const {
    Words<4> starts;
#pragma unroll
    for (int piece = First; piece < End; ++piece) {
      if (piece == First || piece % 4 == 0) starts = load<Words<4>>(starts_.pointer(), piece / 4);
      copy.to(piece).fill_if(row() < kPieceTokens && !copy.is_ragged(), copy.from(starts[piece % 4]),
                             copy.columns > 0 ? kChunkBytes : 0);
    }
  }

  /// Copying part of a chunk takes five more instructions, which the other pieces are spared.
  __device__ __forceinline__ void start_ragged(const Copy& copy) const {
#pragma unroll 1
    for (int piece = 0; piece < kPieces; ++piece) {
      copy.to(piece).fill_if(row() < kPieceTokens && copy.is_ragged(), copy.from(load<Word>(starts_.pointer(), piece)),
                             copy.columns * int{sizeof(Bf16)});
    }
  }

  __device__ __forceinline__ void read(std::uint32_t (&fragments)[4], int stage, int step, int index) const {
    const int slice = 2 * index / (Tokens / 8);
    const int first_token = 2 * index % (Tokens / 8) * 8;
    const Place place{(read_ + stage).offset ^ 2 * slice * kChunkBytes};
    ptx::load_matrices(fragments, place.pointer() + step * kStepBytes + first_token * kTokenStepBytes);
  }

 private:
  static constexpr int kPaddedPieces = round_up(kPieces, 4);
  static_assert(kPieceTokens * kPaddedPieces * sizeof(Word) <= SharedOffsets::kTable);
  static_assert(kPieceTokens * kStepChunks >= Tokens && kPieceTokens % kStepChunks == 0 && Tokens % kPieceTokens == 0);

  __device__ static int row() { return threadIdx.x / kStepChunks; }
  __device__ static int chunk() { return threadIdx.x % kStepChunks; }
  __device__ static int swizzled(int token, int chunk) {
    return token * kTokenStepBytes + (chunk ^ token % kStepChunks) * kChunkBytes;
  }
  /// Each eight lanes name the rows of one of the four matrices that an `ldmatrix` reads.
  __device__ static int read_offset() {
    const int matrix = threadIdx.x % kLanes / 8;
    return Tokens == 8 ? swizzled(threadIdx.x % 8, matrix) : swizzled(threadIdx.x % 8 + matrix / 2 * 8, matrix % 2);
  }

  const Chunk* x_;
  const Place starts_;
  const Place written_;
  const Place read_;
  int columns_;
};

/// One plane of a stage. A warp copies just the bytes that it reads. So it may refill them as soon as they are in its
/// registers, and nearly the whole ring is in flight at any time.
template <class PlaneType, int Strips>
class PlaneRing {
  static constexpr int kStepChunks = PlaneType::kStepBytes / kChunkBytes;
  /// The chunks that a warp reads of each of the plane's runs.
  static constexpr int kRunChunks = Strips * kLanes * PlaneType::kRun * sizeof(Word) / kChunkBytes;
  static constexpr int kRunPieces = ceil_div(kRunChunks, kLanes);

 public:
  /// `tile` is where this consumer's part of the plane lies in the first stage, arranged as in the matrix.
  __device__ __forceinline__ PlaneRing(const std::byte* plane, Place tile)
      : plane_(plane), own_{kept<int>(tile.offset + own_chunk() * kChunkBytes)} {}

  /// Returns a tile in which this thread finds the words of its first strip as those of thread 0.
  __device__ const std::byte* own(int stage) const {
    constexpr int kThreadBytes = PlaneType::kRun * sizeof(Word);
    return (own_ + stage + lane() * (kThreadBytes - kChunkBytes)).pointer();
  }

  /// `first_step` is the tile's `Geometry::step_index`.
  __device__ __forceinline__ void start(Word first_step, int step, bool exists, int stage) const {
    const Chunk* from = reinterpret_cast<const Chunk*>(plane_) + (first_step * kStepChunks + own_chunk());
#pragma unroll
    for (int piece = 0; piece < PlaneType::kRuns * kRunPieces; ++piece) {
      const int chunk =
          step * kStepChunks + piece / kRunPieces * (kStepChunks / PlaneType::kRuns) + piece % kRunPieces * kLanes;
      (own_ + stage + chunk * kChunkBytes).fill_if(lane() < kRunChunks, from + chunk, exists ? kChunkBytes : 0);
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % kLanes; }
  __device__ static Word own_chunk() { return threadIdx.x / kLanes % (kStrips / Strips) * kRunChunks + lane(); }

  const std::byte* plane_;
  const Place own_;
};

/// Each of its *slots* holds every consumer's header, if the layout has those, and tail. A consumer's warps share them,
/// so there is one slot more than there are stages. A tile past the work repeats the last, and can be decoded too.
template <class Code, int Threads>
class TailRing {
 public:
  __device__ __forceinline__ TailRing(const GemmArguments& arguments, const Work& work, int row_tile)
      : arguments_(arguments),
        work_(work),
        row_tile_(row_tile),
        first_{kept<int>(arguments.shared.activations + arguments.shared.stages * arguments.shared.stage_bytes +
                         threadIdx.x / Threads * arguments.shared.consumer_bytes)} {
    fetch_ranges(work.first_column_tile() / kLanes * kLanes);
  }

  /// A slot too is named by its offset from the first.
  __device__ int slot_bytes() const { return arguments_.partition.consumers * arguments_.shared.consumer_bytes; }
  __device__ Place header(int slot) const { return first_ + slot; }
  __device__ Place tail(int slot) const { return header(slot) + kHeaderBytes; }

  /// Starts one chunk for each thread, which is all of an ordinary tail. Tiles go in order, each followed by `finish`.
  __device__ __forceinline__ void start(int tile, int slot) {
    if constexpr (HasTileHeaders<Code>) {
      const std::byte* from = arguments_.matrix.template tile_header<Code>(row_tile_, within_work(tile));
      (header(slot) + own_offset()).fill_if(own_offset() < kHeaderBytes, from + own_offset());
    }
    if constexpr (Code::kHasTails) {
      const Words<2> range = range_of(tile);
      start_chunks(range, slot, 0);
      is_finished_ = range[1] - range[0] <= Threads && !is_last_held(tile);
    }
  }

  __device__ __forceinline__ bool is_finished() const { return is_finished_; }

  __device__ __forceinline__ void finish(int tile, int slot) {
    if constexpr (Code::kHasTails) {
      if (__all_sync(~0U, std::exchange(is_finished_, true))) return;
      const Words<2> range = range_of(tile);
#pragma unroll 1
      for (Word done = Threads; done < range[1] - range[0]; done += Threads) start_chunks(range, slot, done);
      if (is_last_held(tile)) fetch_ranges(tile + 1);
    }
  }

 private:
  static_assert(kTailUnitBytes == kChunkBytes);
  static constexpr int kHeaderBytes = HasTileHeaders<Code> ? WeightStage<Code>::kRowsBytes : 0;
  static_assert(kHeaderBytes <= Threads * kChunkBytes);

  __device__ static int own_offset() { return threadIdx.x % Threads * kChunkBytes; }
  __device__ static bool is_last_held(unsigned tile) { return tile % kLanes == kLanes - 1; }
  __device__ int within_work(int tile) const { return min(tile, work_.end_column_tile() - 1); }

  __device__ __forceinline__ void start_chunks(Words<2> range, int slot, Word done) const {
    const Word unit = range[0] + done + threadIdx.x % Threads;
    (tail(slot) + done * kChunkBytes + own_offset()).fill_if(unit < range[1], arguments_.matrix.tail_at(unit));
  }

  __device__ __forceinline__ Words<2> range_of(unsigned tile) const {
    return {{__shfl_sync(~0U, ranges_[0], tile % kLanes), __shfl_sync(~0U, ranges_[1], tile % kLanes)}};
  }

  /// Each lane holds the range of one of 32 tails, so that the warp seldom waits for an offset.
  __device__ __forceinline__ void fetch_ranges(int first_tile) {
    if constexpr (Code::kHasTails) {
      const int tile = first_tile + static_cast<int>(threadIdx.x % kLanes);
      ranges_ = arguments_.matrix.template tail_range<Code>(kept(row_tile_), within_work(tile));
    }
  }

  const GemmArguments& arguments_;
  const Work& work_;
  const int row_tile_;
  const Place first_;
  Words<2> ranges_{};
  bool is_finished_ = true;
};

}  // namespace welter::cuda::sm80
