// The cost model of the wide mma.sync kernel. Nothing in it is fitted: it counts the cycles for which each unit of an
// SM is busy, from the kernel's machine code and an H100's published rates. An Ampere or Ada
// GPU does less in each cycle, so a schedule that keeps an H100 busy keeps it busy too.
// A block's *pace* is its time for one column
// tile.
#include <algorithm>
#include <cmath>

#include "weights/cuda/sm80/tile.hpp"
#include "weights/schedule/cost_model.hpp"
#include "weights/schedule/launch_config.hpp"

namespace welter {
namespace {

using namespace layout;

constexpr double kCyclesPerUs = 1755;
constexpr int kSchedulers = 4;                  // Each has one tensor core, and a quarter of the SM's warps.
constexpr double kMmaCycles = 6.5;              // A tensor core needs this long for 16 rows, 16 columns and 8 tokens.
constexpr double kInstructionCycles = 1.5;      // Integer instructions take two cycles of a scheduler, and others one.
constexpr double kLoneInstructionCycles = 2.5;  // A warp alone also waits for its own results.
constexpr double kSharedBytesPerCycle = 128;
constexpr double kL2BytesPerCycle = 28;  // This and the next are one SM's share.
constexpr double kMemoryBytesPerCycle = 14;
constexpr double kL2Latency = 400;
constexpr double kMemoryLatency = 1400;  // This is under load.

/// What it takes to decode one strip of a tile.
struct DecoderCosts {
  double instructions;
  double shared_cycles;  // These are for the table and the pool, with their bank conflicts.
  double latency;        // This is the chain of look-ups.
};
constexpr DecoderCosts kLightDecoder{95, 0, 0};
constexpr DecoderCosts kHuffmanDecoder{210, 70, 320};
/// A warp's instructions in each tile for addresses, barriers and branches.
constexpr double kLoopInstructions = 110;

/// The total time of things that overlap, but never perfectly.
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
    return overlapped(tiles() * paces, memory()) + pieces() * (waves * start() + on_busiest * stores()) +
           reduction(std::min(on_busiest, resident));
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
    return whole_units() + (schedule_.split == kStreamK ? (partition_.range_start(1) - 1.0) / column_tiles_ + 1 : 0);
  }

  /// The pace of each of `at_once` blocks on one SM.
  [[nodiscard]] double pace(int at_once) const {
    const int strips = cuda::sm80::MmaTile{schedule_.tile_tokens}.warp_strips();
    const int warps = at_once * partition_.consumers * kStrips / strips;
    const double warps_on_a_scheduler = ceil_div(warps, kSchedulers);
    const double fragments = width_ / 8 * kTileColumns / 16;
    const double instructions = fragments * (strips + 0.5) + strips * decoder_.instructions + kLoopInstructions;
    const double activation_bytes = width_ * kTileColumns * sizeof(Bf16);
    const double weight_bytes = config_.shared.stage_bytes - activation_bytes;

    const double tensor_cores = warps_on_a_scheduler * strips * fragments * kMmaCycles;
    const double schedulers = warps_on_a_scheduler * instructions * kInstructionCycles;
    // Each warp reads all activations. Weights are written once and read once.
    const double shared =
        (warps * activation_bytes + at_once * (activation_bytes + 2 * weight_bytes)) / kSharedBytesPerCycle +
        warps * strips * decoder_.shared_cycles;
    const double l2 = at_once * config_.shared.stage_bytes / kL2BytesPerCycle;
    const double alone = instructions * kLoneInstructionCycles + decoder_.latency + strips * fragments * kMmaCycles / 2;
    // A ring goes round no faster than it is refilled. The activations have one step less for that than the weights.
    const double weights = (kMemoryLatency + alone / 4) / config_.shared.stages;
    const double activations = kL2Latency * kTileSteps / (config_.shared.activation_stages - 1);
    return overlapped(tensor_cores, schedulers, shared, l2, std::max({alone, weights, activations}));
  }

  [[nodiscard]] double memory() const {
    const double passes =
        groups_ > 1 ? active_groups() / groups_ : ceil_div(partition_.token_tiles, partition_.band_tiles);
    return static_cast<double>(problem_.matrix.packed_bytes) * passes /
           (kMemoryBytesPerCycle * problem_.gpu.multiprocessors);
  }

  /// The first tail takes two trips to memory, since its offset comes first.
  [[nodiscard]] static double start() { return 2 * kMemoryLatency; }
  [[nodiscard]] double stores() const { return schedule_.tile_rows * width_ * sizeof(Bf16) / kL2BytesPerCycle; }

  /// The block that finishes an item reads every other part, after the last of them has been written.
  [[nodiscard]] double reduction(int at_once) const {
    if (schedule_.split == 1) return 0;
    const double part = at_once * 2 * stores() + kL2Latency;
    if (partition_.chained) return 2 * part;
    const int parts =
        schedule_.split == kStreamK ? ceil_div(column_tiles_, partition_.range_start(1)) : schedule_.split;
    return (parts + 1) * part + 2 * kL2Latency;
  }

  const GemmProblem& problem_;
  const Schedule& schedule_;
  const LaunchConfig config_ = configure_launch(problem_.matrix, problem_.tokens, problem_.groups, schedule_);
  const cuda::Partition& partition_ = config_.partition;
  const DecoderCosts& decoder_ = multiplied_layout(problem_.matrix.layout, schedule_.pipeline) == Layout::huffman
                                     ? kHuffmanDecoder
                                     : kLightDecoder;
  const int column_tiles_ = geometry_of(problem_.matrix).column_tiles();
  const double width_ = schedule_.tile_tokens;
  const double groups_ = std::max(problem_.groups, 1);
};

}  // namespace

double calculated_microseconds(const GemmProblem& problem, const Schedule& schedule) {
  return Cycles(problem, schedule).total() / kCyclesPerUs;
}

}  // namespace welter
