// The main loop of the mma.sync kernel. docs/internals/kernels.md explains its design.
#pragma once

#include <utility>

#include "weights/cuda/sm80/rings.cuh"

namespace welter::cuda::sm80 {

/// Multiplies one piece of work. A step is a row of *beats*, each of which is one `ldmatrix` and the products that use
/// it. Copies, decoding and the step's one barrier lie between the beats, so that the tensor cores always have work.
template <class Code, int Tokens>
class MainLoop {
  static constexpr int kStrips = MmaTile{Tokens}.warp_strips();
  static constexpr int kConsumerThreads = MmaTile{Tokens}.consumer_threads();
  static constexpr int kMostStages = MmaTile{Tokens}.most_stages();
  using Activations = ActivationRing<Tokens>;
  using Lows = PlaneRing<LowPlane, kStrips>;
  using Codes = PlaneRing<typename Code::CodePlane, kStrips>;

 public:
  using Sums = std::array<Accumulator<Tokens>, kStrips>;

  /// All threads must have left the rings, and all copies to them must have landed.
  __device__ __forceinline__ MainLoop(const GemmArguments& arguments, const Work& work, int warp)
      : arguments_(arguments),
        work_(work),
        table_{block_memory + SharedOffsets::kTable, arguments.matrix.table.offset_mask},
        row_tile_(work.row_tile(warp / (kConsumerThreads / kLanes), arguments.matrix.geometry)),
        tails_(arguments, work, row_tile_),
        lows_(arguments.matrix.low, own_planes()),
        codes_(arguments.matrix.codes, own_planes() + WeightStage<Code>::kLowBytes),
        activations_(arguments, work),
        tile_(work.first_column_tile()) {}

  /// Starts the first copies.
  __device__ __forceinline__ void fill_rings() {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if constexpr (kSharesPalettes) {
        palettes_[strip][0] = load<Word>(arguments_.matrix.palettes, row_tile_ * kTileThreads + thread(strip));
      } else {
        palettes_[strip] = arguments_.matrix.template thread_palettes<Code>(row_tile_, thread(strip));
      }
    }
#pragma unroll 1
    for (int index = 0; index < stages(); ++index) {
      start_tile(lows_, tile_ + index, index * arguments_.shared.stage_bytes);
      start_tile(codes_, tile_ + index, index * arguments_.shared.stage_bytes);
    }
    __syncthreads();
#pragma unroll 1
    for (unsigned step = 0; step < kTileSteps * stages() - 1; ++step) {
      const int index = step / kTileSteps;
      auto copy = activations_.plan(tile_ + index, step % kTileSteps, index * arguments_.shared.stage_bytes);
      if (is_before_work(tile_, step)) copy.columns = 0;
      activations_.template start<0, Activations::kPieces>(copy);
    }
    // The tails come last, since they wait for their offsets.
#pragma unroll 1
    for (int index = 0; index < stages() + kLead; ++index) {
      tails_.start(tile_ + index, index * tails_.slot_bytes());
      tails_.finish(tile_ + index, index * tails_.slot_bytes());
    }
  }

  __device__ __forceinline__ void multiply(Sums& sums) {
    ptx::wait_for_all_copies();
    __syncthreads();
    auto decoders = [&]<int... Strip>(std::integer_sequence<int, Strip...>) {
      return Decoders{open_tile(Strip, {})...};
    }
    (std::make_integer_sequence<int, kStrips>());
    if constexpr (Code::kRanked) {
      __syncwarp();
      start_tile(codes_, tile_ + stages(), 0);
#pragma unroll
      for (auto& decoder : decoders) decoder.decode_codes();
    }
    open_step(0, 0, 0);
    read_first_beats();

    const int last_stage = (stages() - 1) * arguments_.shared.stage_bytes;
    const int last_slot = stages() * tails_.slot_bytes();
    int slot = 0;
#pragma unroll 1
    do {
      // With at most two stages, the other one is both the next and the earlier.
      const int other_stage = kMostStages == 1 ? 0 : last_stage - stage_;
      const int next_slot = slot == last_slot ? 0 : slot + tails_.slot_bytes();
      const int earlier_slot = slot == 0 ? last_slot : slot - tails_.slot_bytes();
      handle_rare_cases(decoders, slot, earlier_slot);
      multiply_step<0>(sums, decoders, {other_stage, earlier_slot}, {stage_, slot});
      if constexpr (!Code::kRanked) tails_.finish(tile_ + stages(), earlier_slot);
      multiply_step<1>(sums, decoders, {stage_, slot}, {other_stage, next_slot});
      stage_ = other_stage;
      slot = next_slot;
    } while (++tile_ * kTileSteps < work_.end_step);
  }

 private:
  using Weights = std::array<StepWeights, kStrips>;
  using Decoders = std::array<TileDecoder<Code>, kStrips>;

  /// Where a tile lies in the rings.
  struct Position {
    int stage;
    int slot;
  };

  static constexpr int kBeats = Activations::kReads;
  /// Activations are read this many beats before their products.
  static constexpr int kBeatsAhead = kBeats <= 4 || Tokens == 128 ? 1 : kStrips == 2 ? 2 : 4;
  static constexpr int kEighth = std::max(kBeats / 8, 1);
  static constexpr int kQuarter = std::max(kBeats / 4, 1);
  /// Look-ups take many registers, so in the widest tiles the second strip's wait until the first's are done.
  static constexpr int kSecondStripBeat = Code::kHasTable && Tokens > 96 ? kBeats * 5 / 8 : kBeats / 2;
  /// Reading a step's last two slices only after its first saves registers.
  static constexpr bool kReadsLowsLate = Code::kRanked && Tokens > 16;
  /// Where registers are scarcest, the four lanes that have the same rows each keep one word of their palettes.
  static constexpr bool kSharesPalettes = Code::kRanked && kStrips * Tokens > 192 && kStrips > 1;
  /// A ranked code's high bytes are decoded during the step before their tile, so its codes and tails come this many
  /// steps earlier than its low bytes.
  static constexpr int kLead = Code::kRanked ? 1 : 0;

  __device__ int stages() const { return kMostStages == 1 ? 1 : arguments_.shared.stages; }
  /// This thread's place in a tile of weights, for one of its strips.
  __device__ static int thread(int strip) {
    return (threadIdx.x % kConsumerThreads / kLanes * kStrips + strip) * kLanes + threadIdx.x % kLanes;
  }
  __device__ Place own_planes() const {
    return Place{arguments_.shared.weights} + threadIdx.x / kConsumerThreads * WeightStage<Code>::kPlaneBytes;
  }
  /// A part of a split-K may start at a tile's second step.
  __device__ bool is_before_work(int tile, int step) const { return tile * kTileSteps + step < work_.first_step; }

  /// All that only some tiles need lies behind one branch, so that the rest of the loop can be scheduled as a whole.
  __device__ __forceinline__ void handle_rare_cases(Decoders& decoders, int slot, int earlier_slot) {
    const Sections& matrix = arguments_.matrix;
    const Geometry& geometry = matrix.geometry;
    const bool is_partial = tile_ * kTileColumns + kTileColumns > geometry.in_features;
    bool is_rare = is_partial;
    if constexpr (Code::kRanked) {
      is_rare |= !tails_.is_finished();
#pragma unroll
      for (const auto& decoder : decoders) is_rare |= decoder.needs_correction();
    }
    if (!__any_sync(~0U, is_rare)) [[likely]]
      return;
    if constexpr (Code::kRanked) {
      tails_.finish(tile_ + stages(), earlier_slot);
      // The ring's copy of the code plane is being refilled by now, so a verbatim strip reads the matrix itself.
      const std::byte* codes = matrix.codes + geometry.step_index(kept(row_tile_), tile_) * Code::CodePlane::kStepBytes;
#pragma unroll
      for (auto& decoder : decoders)
        decoder.correct({.codes = codes, .tail = tails_.tail(slot).pointer(), .steps = geometry.steps_in(tile_)});
    }
    if (is_partial && geometry.in_features % kChunkColumns != 0) {
      __syncthreads();
      activations_.start_ragged(activations_.plan(tile_, geometry.steps_in(tile_) - 1, stage_));
      ptx::wait_for_all_copies();
      __syncthreads();
      read_first_beats();
    }
  }

  /// Multiplies the open step, refills what the warp or the block has left, and opens the next step. `earlier` and
  /// `next` are the positions of the steps before and after this one. Copies start in bursts, since the first after a
  /// read of shared memory must wait for that read.
  template <int Step>
  __device__ __forceinline__ void multiply_step(Sums& sums, Decoders& decoders, Position earlier, Position next) {
    constexpr bool kDecodes = Code::kRanked && Step == 1;
    constexpr int kFirstBurst = std::min(Activations::kPieces, 4);
    Weights weights = opened_;
    if constexpr (Code::kRanked) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) weights[strip].high = decoders[strip].high_bytes()[Step];
    }
    const int coming_tile = tile_ + stages();
    const auto copy = activations_.plan(coming_tile + Step - 1, 1 - Step, earlier.stage);

    multiply_beats<Step, 0, 1>(sums, weights, next);
    activations_.template start<0, kFirstBurst>(copy);
    multiply_beats<Step, 1, kEighth>(sums, weights, next);
    activations_.template start<kFirstBurst, Activations::kPieces>(copy);
    multiply_beats<Step, kEighth, kQuarter>(sums, weights, next);

    // The activations close a group, and the weights open the next. So a group holds all that one step needs, and its
    // weights, which come from farther away, start a step earlier.
    ptx::commit_copies();
    if constexpr (kReadsLowsLate) read_lows(weights, stage_, Step, 1);
    __syncwarp();
    start_step(lows_, coming_tile, Step, stage_);
    if constexpr (!Code::kRanked) start_step(codes_, coming_tile, Step, stage_);
    if constexpr (Step == kLead) tails_.start(coming_tile + kLead, earlier.slot);

    if constexpr (kDecodes) decode<0>(decoders, next);
    multiply_beats<Step, kQuarter, kSecondStripBeat>(sums, weights, next);
    if constexpr (kDecodes && kStrips == 2) decode<1>(decoders, next);
    multiply_beats<Step, kSecondStripBeat, kBeats - kBeatsAhead>(sums, weights, next);

    // The instruction takes a constant. With two stages, the groups of the two steps after the next stay in flight.
    if constexpr (kMostStages > 1) ptx::wait_for_copies<kTileSteps>(kTileSteps);
    if (stages() == 1) ptx::wait_for_copies<0>(0);
    __syncthreads();
    open_step(next.stage, 1 - Step, next.slot);
    multiply_beats<Step, kBeats - kBeatsAhead, kBeats>(sums, weights, next);
  }

  template <int Step, int First, int End>
  __device__ __forceinline__ void multiply_beats(Sums& sums, const Weights& weights, Position next) {
    constexpr int kFragments = Tokens / 8;
    constexpr bool kReadsNextStep = First + kBeatsAhead >= kBeats;
#pragma unroll
    for (int beat = First; beat < End; ++beat) {
      auto& oldest = ahead_[beat % kBeatsAhead];
      const std::uint32_t tokens[] = {oldest[0], oldest[1], oldest[2], oldest[3]};
      activations_.read(oldest, kReadsNextStep ? next.stage : stage_, kReadsNextStep ? 1 - Step : Step,
                        (beat + kBeatsAhead) % kBeats);
#pragma unroll
      for (int index = 2 * beat; index < 2 * beat + 2; ++index) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          if (index % kFragments == 0) {
#pragma unroll
            for (int pair = 0; pair < 4; ++pair) {
              slice_[strip][pair] = weights[strip].pair(index / kFragments * 2 + pair % 2, pair / 2);
            }
          }
          ptx::mma(sums[strip].values + index % kFragments * 4, slice_[strip], tokens + index % 2 * 2);
        }
      }
    }
  }

  /// Decodes a strip's high bytes of the next tile. The last strip to read its codes starts their refill.
  template <int Strip>
  __device__ __forceinline__ void decode(Decoders& decoders, Position next) const {
    decoders[Strip] = open_tile(Strip, next);
    if constexpr (Strip == kStrips - 1) {
      __syncwarp();
      start_step(codes_, tile_ + stages() + 1, 0, next.stage);
      start_step(codes_, tile_ + stages() + 1, 1, next.stage);
    }
    decoders[Strip].decode_codes();
    // Without this use, the compiler puts the decoding off until the next tile needs it.
#pragma unroll
    for (int quad = 0; quad < kTileSteps * kStepQuads; ++quad) {
      asm volatile("" ::"r"(decoders[Strip].high_bytes()[quad / kStepQuads][quad % kStepQuads]));
    }
  }

  template <class Ring>
  __device__ __forceinline__ void start_step(const Ring& ring, int tile, int step, int stage,
                                             bool is_skipped = false) const {
    const Geometry& geometry = arguments_.matrix.geometry;
    // In 64 bits, the tile's row would take two registers.
    const Word first_step = static_cast<Word>(geometry.step_index(0, tile)) + row_tile_ * geometry.steps_in(tile);
    ring.start(first_step, step, !is_skipped && tile * kTileSteps + step < work_.end_step, stage);
  }

  template <class Ring>
  __device__ __forceinline__ void start_tile(const Ring& ring, int tile, int stage) const {
    start_step(ring, tile, 0, stage, is_before_work(tile, 0));
    start_step(ring, tile, 1, stage);
  }

  /// The planes are placed so that this thread reads them as `thread(strip)`.
  __device__ __forceinline__ TileBytes tile_bytes(int stage, int slot) const {
    return {lows_.own(stage) - thread(0) * LowPlane::kRun * sizeof(Word),
            codes_.own(stage) - thread(0) * Code::CodePlane::kRun * sizeof(Word), tails_.tail(slot).pointer(),
            tails_.header(slot).pointer()};
  }

  /// Reads one of the two runs of a step's low plane, which each hold two slices.
  __device__ __forceinline__ void read_lows(Weights& weights, int stage, int step, int run) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto words = Plane<LowPlane::kRun>::read(lows_.own(stage), step * LowPlane::kRuns + run, strip * kLanes);
#pragma unroll
      for (int word = 0; word < LowPlane::kRun; ++word) weights[strip].low[run * LowPlane::kRun + word] = words[word];
    }
  }

  /// Reads a step's planes into registers.
  __device__ __forceinline__ void open_step(int stage, int step, int slot) {
    if constexpr (Code::kRanked) {
      read_lows(opened_, stage, step, 0);
      if constexpr (!kReadsLowsLate) read_lows(opened_, stage, step, 1);
    } else {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        opened_[strip] = Code::decode(tile_bytes(stage, slot), step, thread(strip));
    }
  }

  /// A ranked code's decoder reads the strip's code plane into registers.
  __device__ __forceinline__ TileDecoder<Code> open_tile(int strip, Position position) const {
    ThreadPalettes palettes = palettes_[strip];
    if constexpr (kSharesPalettes) {
#pragma unroll
      for (int word = 0; word < kRowThreads; ++word)
        palettes[word] = __shfl_sync(~0U, palettes_[strip][0], word, kRowThreads);
    }
    return {tile_bytes(position.stage, position.slot), thread(strip), palettes, table_};
  }

  __device__ __forceinline__ void read_first_beats() {
#pragma unroll
    for (int beat = 0; beat < kBeatsAhead; ++beat) activations_.read(ahead_[beat], stage_, 0, beat);
  }

  const GemmArguments& arguments_;
  const Work& work_;
  const DecodeTable table_;
  const int row_tile_;
  TailRing<Code, kConsumerThreads> tails_;
  const Lows lows_;
  const Codes codes_;
  const Activations activations_;

  int tile_;
  int stage_ = 0;
  ThreadPalettes palettes_[kStrips]{};
  Weights opened_{};  ///< The open step. A ranked code has only low bytes here.
  std::uint32_t slice_[kStrips][4];
  std::uint32_t ahead_[kBeatsAhead][4];
};

}  // namespace welter::cuda::sm80
