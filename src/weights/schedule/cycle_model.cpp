// The cost model of the mma.sync kernel. It counts the cycles for which each unit of an SM is busy, at rates that were
// fitted to an H200. An Ampere or Ada GPU does less in each cycle, so a schedule that keeps an H200 busy keeps it busy
// too. A block's *pace* is its time for one column tile.
#include <algorithm>
#include <cmath>

#include "weights/cuda/sm80/tile.hpp"
#include "weights/schedule/cost_model.hpp"
#include "weights/schedule/launch_config.hpp"

namespace welter {
namespace {

using namespace layout;

constexpr double kCyclesPerUs = 1755;
constexpr int kSchedulers = 4;  // Each has one tensor core, and a quarter of the SM's warps.
constexpr double kSharedBytesPerCycle = 128;

/// A scheduler's cycles for one `mma.sync`, and for any other instruction. The two hardly overlap.
struct IssueCosts {
  double product;
  double other;
};
constexpr IssueCosts kBusyIssue{4.9, 2.3};
constexpr IssueCosts kLoneIssue{5.7, 3.35};  // A warp alone also waits for its own results.
/// A warp's instructions in each tile for copies, barriers and branches.
constexpr double kLoopInstructions = 41;
/// A tile's barriers take this long for each warp of the block, since all wait for the slowest.
constexpr double kBarrierCycles = 19;

constexpr double kMemoryBytesPerCycle = 19.1;  // This and the next are one SM's share.
constexpr double kL2BytesPerCycle = 62;
constexpr double kMemoryLatency = 1670;  // This and the next are under load.
constexpr double kL2Latency = 620;
/// A piece of work starts with empty rings. Its first tail takes two trips to memory, since its offset comes first.
constexpr double kStartCycles = 4800;
/// Where some SMs have more work than others, this much of the difference shows in the time. The rest is made up when
/// the others end, and leave them the memory.
constexpr double kShownImbalance = 0.5;

/// What it takes to decode one strip of a tile.
struct DecoderCosts {
  double instructions;
  double shared_cycles;  // These are for the table and the pool, with their bank conflicts.
  double latency;        // This is the chain of look-ups.
};
constexpr DecoderCosts kLightDecoder{105, 0, 0};
constexpr DecoderCosts kHuffmanDecoder{161, 115, 320};

/// The total time of things that overlap, but never perfectly. It is their p-norm, with p = 4.
template <class... Times>
double overlapped(Times... times) {
  return std::sqrt(std::sqrt((((times * times) * (times * times)) + ...)));
}

class Cycles {
 public:
  Cycles(const GemmProblem& problem, const Schedule& schedule) : problem_(problem), schedule_(schedule) {}

  [[nodiscard]] double total() const {
    // The busiest SM has full waves of blocks, and then perhaps a few more.
    const int resident = std::max(resident_blocks(problem_.matrix, config_, schedule_, problem_.gpu), 1);
    const int on_busiest = static_cast<int>(std::ceil(blocks() / problem_.gpu.multiprocessors));
    const int full_waves = on_busiest / resident;
    const int rest = on_busiest % resident;
    const double paces = full_waves * pace(resident) + (rest > 0 ? pace(rest) : 0);
    const double waves = full_waves + (rest > 0 ? 1 : 0);
    const double imbalance = on_busiest * std::min<double>(blocks(), problem_.gpu.multiprocessors) / blocks();
    const double loops = tiles() * paces;
    const double reads = memory() * std::lerp(1.0, imbalance, kShownImbalance);
    // These two overlap better than the others.
    return std::sqrt(overlapped(loops * loops, reads * reads)) +
           pieces() * (waves * kStartCycles + on_busiest * stores()) + reduction(std::min(on_busiest, resident));
  }

 private:
  /// The experts that have tokens. Each token picks one at random, so far as the host knows.
  [[nodiscard]] double active_groups() const {
    return groups_ * (1 - std::pow(1 - 1 / groups_, static_cast<double>(problem_.tokens)));
  }
  /// The work items that exist. An expert's last tile of tokens is half empty on average.
  [[nodiscard]] double items() const {
    if (groups_ == 1) return partition_.items();
    const double tiles_of_each = static_cast<double>(problem_.tokens) / active_groups() / width_;
    return partition_.row_blocks * active_groups() * std::max(1.0, tiles_of_each + 0.5);
  }
  [[nodiscard]] double blocks() const {
    return schedule_.split == kStreamK ? partition_.clusters()
                                       : std::min<double>(items(), partition_.clusters()) * partition_.split;
  }
  [[nodiscard]] double whole_units() const {
    return std::ceil((groups_ == 1 ? partition_.whole_units : items()) / partition_.cohorts);
  }
  /// The column tiles of the block that has the most, and the pieces of work that they lie in.
  [[nodiscard]] double tiles() const {
    return whole_units() * ceil_div(partition_.part_steps, +kTileSteps) + partition_.range_start(1);
  }
  [[nodiscard]] double pieces() const {
    if (schedule_.split != kStreamK) return whole_units();
    const double crossed_ends = (partition_.range_start(1) - 1.0) / column_tiles_;
    return whole_units() + 1 + std::lerp(crossed_ends, std::ceil(crossed_ends), kShownImbalance);
  }

  /// The pace of each of `at_once` blocks on one SM.
  [[nodiscard]] double pace(int at_once) const {
    const int strips = tile_.warp_strips();
    const int block_warps = tile_.running_consumers(partition_.consumers) * kStrips / strips;
    const int warps = at_once * block_warps;
    const double fragments = width_ / 8 * kTileColumns / 16;
    const double instructions = fragments / 2 + strips * decoder_.instructions + kLoopInstructions;
    const auto issue = [&](IssueCosts costs) {
      return strips * fragments * costs.product + instructions * costs.other;
    };
    const double activation_bytes = width_ * kTileColumns * sizeof(Bf16);
    const double weight_bytes = config_.shared.stage_bytes - activation_bytes;

    const double schedulers = ceil_div(warps, kSchedulers) * issue(kBusyIssue);
    // Each warp reads all activations. Weights are written once and read once.
    const double shared =
        (warps * activation_bytes + at_once * (activation_bytes + 2 * weight_bytes)) / kSharedBytesPerCycle +
        warps * strips * decoder_.shared_cycles;
    const double alone = issue(kLoneIssue) + decoder_.latency;
    // A ring goes round no faster than it is refilled.
    const double ring = kMemoryLatency / config_.shared.stages;
    return overlapped(schedulers, shared, alone, ring) + block_warps * kBarrierCycles;
  }

  [[nodiscard]] double memory() const {
    const double passes =
        groups_ > 1 ? active_groups() / groups_ : ceil_div(partition_.token_tiles, partition_.band_tiles);
    return static_cast<double>(problem_.matrix.packed_bytes) * passes /
           (kMemoryBytesPerCycle * problem_.gpu.multiprocessors);
  }

  [[nodiscard]] double stores() const { return schedule_.tile_rows * width_ * sizeof(Bf16) / kL2BytesPerCycle; }

  /// The block that finishes an item reads every other part, after the last of them has been written.
  [[nodiscard]] double reduction(int at_once) const {
    if (schedule_.split == 1) return 0;
    // One block writes its part. In a split-K of three or more, the last one writes and reads its own too.
    const int own_parts = schedule_.split > 2 ? 1 : 0;
    const int earlier_parts =
        schedule_.split == kStreamK ? ceil_div(column_tiles_, partition_.range_start(1)) : schedule_.split - 1;
    const int fragments = (earlier_parts + own_parts) * tile_.warp_strips() * schedule_.tile_tokens / 8;
    // Setting a flag and seeing it are a trip each. A chained block reads its one part while its rings fill.
    const int trips = 2 + (partition_.chained ? 0 : ceil_div(fragments, tile_.batch_fragments()));
    return trips * kL2Latency + at_once * stores() * (2 + earlier_parts + 2 * own_parts);
  }

  const GemmProblem& problem_;
  const Schedule& schedule_;
  const LaunchConfig config_ = configure_launch(problem_.matrix, problem_.tokens, problem_.groups, schedule_);
  const cuda::Partition& partition_ = config_.partition;
  const cuda::sm80::MmaTile tile_{multiplied_layout(problem_.matrix.layout, schedule_.pipeline), schedule_.tile_tokens};
  const DecoderCosts& decoder_ = tile_.has_table() ? kHuffmanDecoder : kLightDecoder;
  const int column_tiles_ = geometry_of(problem_.matrix).column_tiles();
  const double width_ = schedule_.tile_tokens;
  const double groups_ = std::max(problem_.groups, 1);
};

}  // namespace

double calculated_microseconds(const GemmProblem& problem, const Schedule& schedule) {
  return Cycles(problem, schedule).total() / kCyclesPerUs;
}

}  // namespace welter
