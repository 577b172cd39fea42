// The main loop of the mma.sync kernel. docs/internals/kernels.md explains its design.
#pragma once

#include <utility>

#include "weights/cuda/sm80/rings.cuh"

namespace welter::cuda::sm80 {

/// Multiplies one piece of work. A step is a row of *beats*, each of which is one `ldmatrix` and the products that use
/// it. Copies, decoding and the step's one barrier lie between the beats, so that the tensor cores always have work.
template <class Code, int Tokens>
class MainLoop {
  static constexpr MmaTile kTile{Code::kLayout, Tokens};
  static constexpr int kStrips = kTile.warp_strips();
  static constexpr int kConsumerThreads = kTile.consumer_threads();
  static constexpr int kStages = kTile.stages();
  using Activations = ActivationRing<kTile>;
  using Lows = PlaneRing<LowPlane, kStrips>;
  using Codes = PlaneRing<typename Code::CodePlane, kStrips>;

 public:
  /// The strips' accumulators, one after the other.
  using Sums = Accumulator<kStrips * Tokens>;

  /// All threads must have left the rings, and all copies to them must have landed.
  __device__ __forceinline__ MainLoop(const GemmArguments& arguments, const Work& work, unsigned warp)
      : arguments_(arguments),
        work_(&work),
        table_{block_memory + kTableOffset, arguments.matrix.table.offset_mask},
        warp_(warp),
        end_step_(uniform(work.end_step - work.first_column_tile() * kTileSteps)),
        tails_(arguments.matrix, row(),
               arguments.shared.activations + kStages * arguments.shared.stage_bytes +
                   consumer() * (kStages + 1) * slot_bytes()),
        lows_(own_planes()),
        codes_(lows_, own_planes() + WeightStage<Code>::kLowBytes, own_planes()),
        activations_(arguments, work) {}

  /// Starts the first copies, in the groups that the main loop would have made for them.
  __device__ __forceinline__ void fill_rings() {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if constexpr (kSharesPalettes) {
        palettes_[strip][0] = load<Word>(arguments_.matrix.palettes, row().row_tile * kTileThreads + thread(strip));
      } else {
        palettes_[strip] = arguments_.matrix.template thread_palettes<Code>(row().row_tile, thread(strip));
      }
    }
#pragma unroll 1
    for (int tile = 0; tile < kStages; ++tile) {
      const int stage = tile * arguments_.shared.stage_bytes;
      // A part of a split-K may start at a tile's second step.
      const int first = tile == 0 ? work_->first_step % kTileSteps : 0;
      seek(tile, tile);
      codes_.start_tile(first, steps_from(tile), stage);
      lows_.start_tile(first, steps_from(tile), stage);
      if (tile > 0) activations_.start(0, stage - arguments_.shared.stage_bytes);
      activations_.start(1, stage, first > 0);
      activations_.advance();
      // The tail comes last, since it waits for its offset.
      start_tail(tile, tile * slot_bytes());
      ptx::commit_copies();
      if (tile > 0) ptx::commit_copies();
    }
    if constexpr (kLead > 0) start_tail(kStages, kStages * slot_bytes());
  }

  /// `stowed` is a copy of the work in shared memory. Only rare cases read it, so it need take no registers.
  __device__ __forceinline__ void multiply(Sums& sums, const Work& stowed) {
    coming_ = kStages;
    wait_for_next_step();
    work_ = &stowed;
    auto decoders = [&]<int... Strip>(std::integer_sequence<int, Strip...>) {
      return Decoders{open_tile(Strip, {})...};
    }
    (std::make_integer_sequence<int, kStrips>());
    seek(coming_, coming_);
    if constexpr (Code::kRanked) {
      __syncwarp();
      codes_.start_tile(0, steps_from(coming_), 0);
      seek(coming_, coming_ + 1);
#pragma unroll
      for (auto& decoder : decoders) decoder.decode_codes();
    }
    open_step(0, 0, 0);
    read_first_beats(0);

    const Geometry& geometry = arguments_.matrix.geometry;
    Position earlier{(kStages - 1) * arguments_.shared.stage_bytes, kStages * slot_bytes()};
    Position now{};
#pragma unroll 1
    do {
      handle_rare_cases(decoders, now);
      const Position next = after(now);
      multiply_step<0>(sums, decoders, earlier, now, now);
      multiply_step<1>(sums, decoders, now, now, next);
      activations_.advance();
      const Word row_tiles = ceil_div<Word>(geometry.out_features, kTileRows);
      lows_.advance(row_tiles);
      codes_.advance(row_tiles);
      earlier = now;
      now = next;
    } while (steps_from(++coming_ - kStages) > 0);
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
  static constexpr int kBeatsAhead = kBeats <= 4 || (Code::kHasTable && Tokens == 128) ? 1 : kStrips == 2 ? 2 : 4;
  /// Weights are refilled, and the next tile's codes read, before this beat. The widest tiles wait until half of the
  /// step's high bytes have left their registers.
  static constexpr int kRefillBeat = kTile.is_short_of_registers() ? kBeats / 2 - 2 : std::max(kBeats / 4, 1);
  /// Reading a step's last two slices only after its first saves registers.
  static constexpr bool kReadsLowsLate = Code::kRanked && Tokens > 16;
  /// Where registers are scarcest, the four lanes that have the same rows each keep one word of their palettes.
  static constexpr bool kSharesPalettes = Code::kRanked && kTile.is_short_of_registers();
  /// A ranked code's high bytes are decoded during the step before their tile, so its codes and tails come this many
  /// tiles earlier than its low bytes.
  static constexpr int kLead = Code::kRanked ? 1 : 0;
  static constexpr int kGroupsInFlight = kTileSteps * (kStages - 1);
  static constexpr int kConsumerWarps = kConsumerThreads / kLanes;

  __device__ int slot_bytes() const { return arguments_.shared.consumer_bytes; }
  __device__ int consumer() const { return warp_ / kConsumerWarps; }
  /// This thread's place in a tile of weights, for one of its strips.
  __device__ int thread(int strip) const {
    return (warp_ % kConsumerWarps * kStrips + strip) * kLanes + threadIdx.x % kLanes;
  }
  __device__ int own_planes() const { return arguments_.shared.weights + consumer() * WeightStage<Code>::kPlaneBytes; }
  __device__ TileRow row() const {
    return {work_->row_tile(consumer(), arguments_.matrix.geometry), work_->first_column_tile(),
            work_->end_column_tile() - 1};
  }
  /// Tiles are counted from the work's first. This returns the steps from one of them to the end of the work.
  __device__ int steps_from(int tile) const { return end_step_ - tile * kTileSteps; }

  __device__ Position after(Position position) const {
    const int stage_bytes = arguments_.shared.stage_bytes;
    if constexpr (kStages == 1) return {0, slot_bytes() - position.slot};
    return {kStages == 2                                    ? stage_bytes - position.stage
            : position.stage == (kStages - 1) * stage_bytes ? 0
                                                            : position.stage + stage_bytes,
            position.slot == kStages * slot_bytes() ? 0 : position.slot + slot_bytes()};
  }

  __device__ std::int64_t step_index(int tile) const {
    return arguments_.matrix.geometry.step_index(row().row_tile, work_->first_column_tile() + tile);
  }
  __device__ __forceinline__ void seek(int low_tile, int code_tile) {
    lows_.seek(arguments_.matrix.low, step_index(low_tile));
    codes_.seek(arguments_.matrix.codes, step_index(code_tile));
  }

  __device__ __forceinline__ void start_tail(int tile, int slot) {
    tails_.start([&] { return row(); }, tile, slot);
  }

  /// Each step commits one group of copies.
  __device__ __forceinline__ void wait_for_next_step() const {
    ptx::wait_for_copies<kGroupsInFlight>(kGroupsInFlight);
    __syncthreads();
  }

  /// Applies the tile's patches. A good part of all tiles have some, so this path too must be short.
  __device__ __forceinline__ void correct(Decoders& decoders, int slot) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if (!entries_[strip].is_verbatim()) [[likely]] {
        decoders[strip].correct({.tail = tails_.tail(slot)});
        continue;
      }
      // The ring's copy of the code plane is being refilled by now, so a verbatim strip reads the matrix itself.
      const Sections& matrix = arguments_.matrix;
      const int tile = coming_ - kStages;
      decoders[strip].correct({.codes = matrix.codes + step_index(tile) * Code::CodePlane::kStepBytes,
                               .tail = tails_.tail(slot),
                               .steps = matrix.geometry.steps_in(work_->first_column_tile() + tile)});
    }
  }

  /// What only some tiles need lies behind one branch, so that the rest of the loop can be scheduled as a whole.
  __device__ __forceinline__ void handle_rare_cases(Decoders& decoders, Position now) {
    const Geometry& geometry = arguments_.matrix.geometry;
    // The matrix's last tile may have one step, and then lies elsewhere than `advance` expects.
    const bool is_near_edge = geometry.in_features % kTileColumns != 0 && steps_from(coming_ + kLead) <= kTileSteps;
    bool is_rare = is_near_edge;
    if constexpr (Code::kRanked) {
#pragma unroll
      for (const auto& decoder : decoders) is_rare |= decoder.needs_correction();
    }
    if (!__any_sync(~0U, is_rare)) [[likely]]
      return;
    if constexpr (Code::kRanked) correct(decoders, now.slot);
    if (!is_near_edge) return;
    seek(coming_, coming_ + kLead);
    const bool is_last = steps_from(coming_ - kStages) <= kTileSteps && work_->end_step == geometry.steps();
    if (is_last && geometry.in_features % kChunkColumns != 0) {
      __syncthreads();
      activations_.start_ragged(kept(geometry.in_features), now.stage, kStages);
      ptx::wait_for_all_copies();
      __syncthreads();
      read_first_beats(now.stage);
    }
  }

  /// Multiplies the open step, refills what the warp or the block has left, and opens the next step. `earlier` and
  /// `next` are the positions of the steps before and after this one. Copies start in bursts, since the first after a
  /// read of shared memory must wait for that read.
  template <int Step>
  __device__ __forceinline__ void multiply_step(Sums& sums, Decoders& decoders, Position earlier, Position now,
                                                Position next) {
    constexpr bool kDecodes = Code::kRanked && Step == 1;
    Weights weights = opened_;
    if constexpr (Code::kRanked) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) weights[strip].high = decoders[strip].high_bytes()[Step];
    }

    // The activations close a group, and the weights open the next. So a group holds all that one step needs, and its
    // weights, which come from farther away, start a step earlier.
    multiply_beats<Step, 0, 1>(sums, weights, now);
    activations_.start(Step, earlier.stage);
    ptx::commit_copies();
    multiply_beats<Step, 1, kRefillBeat>(sums, weights, now);

    if constexpr (kReadsLowsLate) read_lows(weights, now.stage, Step, 1);
    if constexpr (kDecodes) open_tiles(decoders, next);
    __syncwarp();
    lows_.start(Step, steps_from(coming_) > Step, now.stage);
    if constexpr (!Code::kRanked) codes_.start(Step, steps_from(coming_) > Step, now.stage);
    if constexpr (kDecodes) codes_.start_tile(0, steps_from(coming_ + 1), next.stage);
    if constexpr (Step == kLead) start_tail(coming_ + kLead, earlier.slot);
    if constexpr (kDecodes) {
#pragma unroll
      for (auto& decoder : decoders) decoder.decode_codes();
    }
    multiply_beats<Step, kRefillBeat, kBeats - kBeatsAhead>(sums, weights, now);

    wait_for_next_step();
    open_step(next.stage, 1 - Step, next.slot);
    multiply_beats<Step, kBeats - kBeatsAhead, kBeats>(sums, weights, next);
  }

  /// `read` is the position of the step from which these beats read ahead.
  template <int Step, int First, int End>
  __device__ __forceinline__ void multiply_beats(Sums& sums, const Weights& weights, Position read) {
    constexpr int kFragments = Tokens / 8;
    constexpr bool kReadsNextStep = First + kBeatsAhead >= kBeats;
#pragma unroll
    for (int beat = First; beat < End; ++beat) {
      auto& oldest = ahead_[beat % kBeatsAhead];
      const std::uint32_t tokens[] = {oldest[0], oldest[1], oldest[2], oldest[3]};
      activations_.read(oldest, read.stage, kReadsNextStep ? 1 - Step : Step, (beat + kBeatsAhead) % kBeats);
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
          ptx::mma(sums.values + (strip * kFragments + index % kFragments) * 4, slice_[strip], tokens + index % 2 * 2);
        }
      }
    }
  }

  __device__ __forceinline__ void open_tiles(Decoders& decoders, Position position) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) decoders[strip] = open_tile(strip, position);
  }

  __device__ __forceinline__ TileBytes tile_bytes(int stage, int slot) const {
    const std::byte* planes = block_memory + (own_planes() + stage);
    return {planes, planes + WeightStage<Code>::kLowBytes, tails_.tail(slot), tails_.header(slot)};
  }

  /// Reads one of the two runs of a step's low plane, which each hold two slices.
  __device__ __forceinline__ void read_lows(Weights& weights, int stage, int step, int run) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const Chunk words = lows_.read(stage, step * LowPlane::kRuns + run, strip);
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
  __device__ __forceinline__ TileDecoder<Code> open_tile(int strip, Position position) {
    if constexpr (Code::kRanked) entries_[strip] = load<StripEntry>(tails_.tail(position.slot), thread(strip) / kLanes);
    ThreadPalettes palettes = palettes_[strip];
    if constexpr (kSharesPalettes) {
#pragma unroll
      for (int word = 0; word < kRowThreads; ++word)
        palettes[word] = __shfl_sync(~0U, palettes_[strip][0], word, kRowThreads);
    }
    return {tile_bytes(position.stage, position.slot), thread(strip), palettes, table_};
  }

  __device__ __forceinline__ void read_first_beats(int stage) {
#pragma unroll
    for (int beat = 0; beat < kBeatsAhead; ++beat) activations_.read(ahead_[beat], stage, 0, beat);
  }

  const GemmArguments& arguments_;
  const Work* work_;
  const DecodeTable table_;
  const unsigned warp_;
  const int end_step_;
  TailRing<Code, kConsumerThreads> tails_;
  Lows lows_;
  Codes codes_;
  Activations activations_;

  int coming_;  ///< The tile whose low bytes take the place of the open one's.
  ThreadPalettes palettes_[kStrips]{};
  StripEntry entries_[kStrips];
  Weights opened_{};  ///< The open step. A ranked code has only low bytes here.
  std::uint32_t slice_[kStrips][4];
  std::uint32_t ahead_[kBeatsAhead][4];
};

}  // namespace welter::cuda::sm80
