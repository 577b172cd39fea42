// The rings of the mma.sync kernel in shared memory, and the copies that fill them. A copy is cut into *pieces* of
// one instruction each. A *stage* holds one column of tiles, first its
// activations and then its planes, and is named by its offset from the first stage.
//
// A step outside the block's work is filled with zeros, so the main loop needs no branch at either end. Zeros in the
// planes decode to finite weights in every layout, and those vanish against the zero activations.
#pragma once

#include "base/cuda/ptx/ampere.cuh"
#include "base/cuda/ptx/shared.cuh"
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

/// The reduction proves to the compiler that all lanes have the same value, which may then take a uniform register.
__device__ __forceinline__ int uniform(int value) { return __reduce_max_sync(~0U, value); }

extern __shared__ __align__(1024) std::byte block_memory[];

/// A place in shared memory, which takes one register.
struct Place {
  Word address;

  __device__ static Place at(int offset) {
    return {static_cast<Word>(__cvta_generic_to_shared(block_memory)) + offset};
  }

  __device__ Place operator+(int bytes) const { return {address + bytes}; }

  __device__ __forceinline__ Chunk read() const {
    Chunk chunk;
    ptx::load_shared(chunk.at, address);
    return chunk;
  }
  __device__ __forceinline__ void read_matrices(std::uint32_t (&to)[4]) const {
    ptx::load_shared_matrices(to, address);
  }

  /// Starts copying a chunk here, of which all but the first `bytes` are zeros.
  __device__ __forceinline__ void fill_if(bool wanted, const void* from, int bytes = kChunkBytes) const {
    ptx::copy_async_if(wanted, address, from, bytes);
  }
};

__device__ __forceinline__ Place kept(Place place) { return {kept(place.address)}; }

/// Each token has 128 bytes in a step. Its chunks are swizzled, so that eight tokens spread over all banks. The ring
/// copies steps in *pairs*: the second step of one tile, and then the first of the next.
template <MmaTile Tile>
class ActivationRing {
  static constexpr int kTokens = Tile.tokens;
  static constexpr int kStepChunks = kStepColumns / kChunkColumns;
  static constexpr int kStepBytes = kTokens * kTokenStepBytes;
  static constexpr int kThreads = Tile.copying_consumers() * Tile.consumer_threads();
  static constexpr int kPieceTokens = std::min(kThreads / kStepChunks, kTokens);
  static constexpr int kPieces = ceil_div(kTokens, kPieceTokens);

 public:
  /// One `ldmatrix` reads two fragments. They are 16 tokens of one slice, or in the narrowest tile two slices.
  static constexpr int kReads = kStepSlices * kTokens / 16;

  /// Stands at the pair that ends with the work's first tile. An absent token repeats the last one, and its outputs are
  /// never stored.
  __device__ __forceinline__ ActivationRing(const GemmArguments& arguments, const Work& work)
      : written_(kept(Place::at(arguments.shared.activations + swizzled(row(), chunk())))),
        read_(kept(Place::at(arguments.shared.activations + read_offset()))) {
    const int first_chunk = (work.first_column_tile() * kTileSteps - 1) * kStepChunks + chunk();
    const int end_column = min(arguments.matrix.geometry.in_features, work.end_step * kStepColumns);
    const int columns = end_column - first_chunk * kChunkColumns;
    left_ = (columns + kStepColumns - 1) / kStepColumns + (columns + kStepColumns - kChunkColumns) / kStepColumns;
    from_ = reinterpret_cast<const Chunk*>(arguments.x) + first_chunk;
#pragma unroll
    for (int index = 0; index < kHeldStarts; ++index) {
      const int token = work.first_token + (kSharesStarts ? chunk() : index) * kPieceTokens + row();
      const Word source = arguments.groups.source_of(min(token, work.end_token - 1));
      starts_[index] = kept(source * static_cast<Word>(arguments.x_stride / kChunkColumns));
    }
  }

  /// Starts step 0 or 1 of the pair. It leaves out a *ragged* chunk, in which a token ends.
  __device__ __forceinline__ void start(int which, int stage, bool is_skipped = false) const {
    const bool is_ragged = left_ == 2 * which + 1 && !is_skipped;
    const bool exists = left_ > 2 * which + 1 && !is_skipped;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      written(stage, 1 - which, piece)
          .fill_if(has(piece) && !is_ragged, from(piece) + which * kStepChunks, exists ? kChunkBytes : 0);
    }
  }

  __device__ __forceinline__ void advance() {
    from_ += kTileSteps * kStepChunks;
    left_ -= 2 * kTileSteps;
  }

  /// Copying part of a chunk takes five more instructions, which the other pieces are spared. `stage` must hold the
  /// matrix's last tile, and the ring must stand at the pair that ends this many tiles later.
  __device__ __forceinline__ void start_ragged(unsigned in_features, int stage, int tiles_later) const {
    const int step = in_features / kStepColumns % kTileSteps;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      written(stage, step, piece)
          .fill_if(has(piece) && chunk() == in_features / kChunkColumns % kStepChunks,
                   from(piece) + (step + 1 - tiles_later * kTileSteps) * kStepChunks,
                   in_features % kChunkColumns * sizeof(Bf16));
    }
  }

  __device__ __forceinline__ void read(std::uint32_t (&fragments)[4], int stage, int step, int index) const {
    const int slice = 2 * index / (kTokens / 8);
    const int first_token = 2 * index % (kTokens / 8) * 8;
    (Place{read_.address ^ 2 * slice * kChunkBytes} + stage + step * kStepBytes + first_token * kTokenStepBytes)
        .read_matrices(fragments);
  }

 private:
  /// Where registers are scarcest, the eight lanes that copy the same tokens each keep the start of one.
  static constexpr bool kSharesStarts = Tile.is_short_of_registers();
  static constexpr int kHeldStarts = kSharesStarts ? 1 : kPieces;
  static_assert(kPieceTokens % kStepChunks == 0 && kPieces <= kStepChunks);

  __device__ const Chunk* from(int piece) const {
    if constexpr (kSharesStarts) return from_ + __shfl_sync(~0U, starts_[0], piece, kStepChunks);
    return from_ + starts_[piece % kHeldStarts];
  }

  __device__ static int row() { return threadIdx.x / kStepChunks; }
  __device__ static int chunk() { return threadIdx.x % kStepChunks; }
  __device__ static bool has(int piece) {
    const int rows = min(kPieceTokens, kTokens - piece * kPieceTokens);
    return (is_wide(kTokens) && rows == kPieceTokens) || row() < rows;
  }
  __device__ static int swizzled(int token, int chunk) {
    return token * kTokenStepBytes + (chunk ^ token % kStepChunks) * kChunkBytes;
  }
  /// Each eight lanes name the rows of one of the four matrices that an `ldmatrix` reads.
  __device__ static int read_offset() {
    const int matrix = threadIdx.x % kLanes / 8;
    return kTokens == 8 ? swizzled(threadIdx.x % 8, matrix) : swizzled(threadIdx.x % 8 + matrix / 2 * 8, matrix % 2);
  }
  __device__ Place written(int stage, int step, int piece) const {
    return written_ + stage + step * kStepBytes + piece * kPieceTokens * kTokenStepBytes;
  }

  const Place written_;
  const Place read_;
  Word starts_[kHeldStarts];  ///< Where each piece's token starts in x, in chunks.
  const Chunk* from_;         ///< This thread's chunk of the pair's first step, in the first token of x.
  int left_;                  ///< From there to the end of the work, two for each whole chunk and one for a ragged one.
};

/// One plane of a stage. A warp copies just the bytes that it reads. So it may refill them as soon as they are in its
/// registers, and nearly the whole ring is in flight at any time.
template <class PlaneType, int Strips>
class PlaneRing {
  /// The bytes that a warp reads of each of the plane's runs.
  static constexpr int kThreadBytes = PlaneType::kRun * sizeof(Word);
  static constexpr int kRunBytes = Strips * kLanes * kThreadBytes;
  static constexpr int kPieceBytes = kLanes * kChunkBytes;
  /// A copy holds an offset of up to this much, either way, in the instruction itself.
  static constexpr int kReachBytes = 2048;
  /// A warp whose run is half a piece copies both steps with one.
  static constexpr bool kJoinsSteps = kRunBytes < kPieceBytes;

 public:
  /// `tile` is where this consumer's part of the plane lies in the first stage, arranged as in the matrix.
  __device__ __forceinline__ explicit PlaneRing(int tile) : written_(kept(Place::at(tile + own_offset()))) {}

  /// A plane with runs as long as another's can share that one's register.
  template <class Other>
  __device__ __forceinline__ PlaneRing(const PlaneRing<Other, Strips>& other, int tile, int other_tile)
      : written_(Other::kRun == PlaneType::kRun ? other.written_ + (tile - other_tile) : PlaneRing(tile).written_) {}

  /// Returns the chunk that this thread has itself copied for a run of one strip. Runs count through both steps.
  __device__ Chunk read(int stage, int run, int strip) const requires(kThreadBytes == kChunkBytes) {
    return (written_ + stage + (run * kTileThreads + strip * kLanes) * kChunkBytes).read();
  }

  /// Moves to the tile with this `Geometry::step_index`.
  __device__ __forceinline__ void seek(const std::byte* plane, std::int64_t first_step) {
    from_ = plane + first_step * PlaneType::kStepBytes + own_offset() + kReachBytes;
  }
  /// Moves to the next column tile, which must have two steps.
  __device__ __forceinline__ void advance(Word row_tiles) {
    from_ += std::uint64_t{row_tiles} * (kTileSteps * PlaneType::kStepBytes);
  }

  __device__ __forceinline__ void start(int step, bool exists, int stage) const requires(!kJoinsSteps) {
#pragma unroll
    for (int run = 0; run < PlaneType::kRuns; ++run) {
#pragma unroll
      for (int done = 0; done < kRunBytes; done += kPieceBytes) {
        const int offset = (step * PlaneType::kRuns + run) * kTileThreads * kThreadBytes + done;
        (written_ + stage + offset).fill_if(true, from_ + (offset - kReachBytes), exists ? kChunkBytes : 0);
      }
    }
  }

  /// The steps from `first` up to `end` exist.
  __device__ __forceinline__ void start_tile(int first, int end, int stage) const {
    if constexpr (kJoinsSteps) {
      (written_ + stage).fill_if(true, from_ - kReachBytes, own_step() >= first && own_step() < end ? kChunkBytes : 0);
    } else {
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) start(step, step >= first && step < end, stage);
    }
  }

 private:
  template <class, int>
  friend class PlaneRing;

  __device__ static int own_step() { return threadIdx.x % kLanes * kChunkBytes / kRunBytes; }
  __device__ static int warp_offset() { return threadIdx.x / kLanes % (kStrips / Strips) * kRunBytes; }
  __device__ static int own_offset() {
    return own_step() * PlaneType::kStepBytes + warp_offset() + threadIdx.x % kLanes * kChunkBytes % kRunBytes;
  }

  const Place written_;
  const std::byte* from_;
};

/// The tiles that one consumer multiplies in a piece of work.
struct TileRow {
  int row_tile;
  int first_tile;
  int last_tile;

  /// Returns the column of a tile that is counted from the first, or that of the last if it lies beyond.
  __device__ int within(int tile) const { return min(first_tile + tile, last_tile); }
};

/// Each of its *slots* holds every consumer's header, if the layout has those, and tail. A consumer's warps share them,
/// so there is one slot more than there are stages. Tiles are counted from the work's first. One past the work repeats
/// an earlier one, and can be decoded too.
template <class Code, int Threads>
class TailRing {
 public:
  __device__ __forceinline__ TailRing(const Sections& matrix, const TileRow& row, int first)
      : matrix_(matrix), first_(first) {
    fetch_ranges(row, 0);
  }

  /// A slot too is named by its offset from the first.
  __device__ const std::byte* header(int slot) const { return block_memory + (first_ + slot); }
  __device__ const std::byte* tail(int slot) const { return header(slot) + kHeaderBytes; }

  /// Tiles must go in order. One chunk for each thread is all of an ordinary tail. `find_row` returns the `TileRow`,
  /// which is seldom needed.
  template <class FindRow>
  __device__ __forceinline__ void start(const FindRow& find_row, unsigned tile, int slot) {
    if constexpr (HasTileHeaders<Code>) {
      const TileRow row = find_row();
      const std::byte* from = matrix_.template tile_header<Code>(row.row_tile, row.within(tile));
      written(slot).fill_if(own_chunk() < kHeaderBytes / kChunkBytes, from + own_chunk() * kChunkBytes);
    }
    if constexpr (Code::kHasTails) {
      const Words<2> range{{__shfl_sync(~0U, ranges_[0], tile), __shfl_sync(~0U, ranges_[1], tile)}};
      start_chunks(range, slot, 0);
      const bool is_last_held = tile % kLanes == kLanes - 1;
      if (!__any_sync(~0U, range[1] - range[0] > Threads || is_last_held)) [[likely]]
        return;
#pragma unroll 1
      for (Word done = Threads; done < range[1] - range[0]; done += Threads) start_chunks(range, slot, done);
      __syncwarp();
      const TileRow row = find_row();
      if (is_last_held && row.within(tile) < row.last_tile) fetch_ranges(row, tile + 1);
    }
  }

 private:
  static_assert(kTailUnitBytes == kChunkBytes);
  static constexpr int kHeaderBytes = HasTileHeaders<Code> ? WeightStage<Code>::kRowsBytes : 0;
  static_assert(kHeaderBytes <= Threads * kChunkBytes);

  __device__ static Word own_chunk() { return threadIdx.x % Threads; }
  __device__ Place written(int slot) const { return Place::at(first_ + slot + own_chunk() * kChunkBytes); }

  __device__ __forceinline__ void start_chunks(Words<2> range, int slot, Word done) const {
    const Word unit = range[0] + done + own_chunk();
    (written(slot) + kHeaderBytes + done * kChunkBytes).fill_if(unit < range[1], matrix_.tail_at(unit));
  }

  /// Each lane holds the range of one of 32 tails, so that the warp seldom waits for an offset.
  __device__ __forceinline__ void fetch_ranges(const TileRow& row, int first_tile) {
    if constexpr (Code::kHasTails) {
      const int tile = first_tile + static_cast<int>(threadIdx.x % kLanes);
      ranges_ = matrix_.template tail_range<Code>(row.row_tile, row.within(tile));
    }
  }

  const Sections& matrix_;
  const int first_;
  Words<2> ranges_{};
};

}  // namespace welter::cuda::sm80
