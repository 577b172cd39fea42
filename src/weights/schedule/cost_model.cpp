// The constants are fitted to timings on an H100 SXM, so that the schedule with the least estimate is close to the
// fastest; docs/internals/kernels.md says how. Times are in microseconds, and a block's *pace* is its time for one
// column tile.
#include "weights/schedule/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "weights/schedule/launch_config.hpp"

namespace welter {
namespace {

using namespace layout;

/// What it costs to decode one consumer's tile.
struct DecoderCosts {
  double busy_us;     // The time for which it keeps its SM busy.
  double latency_us;  // The time that it takes with the SM to itself.
  double power_us;    // The time that it adds to the whole GPU, whose clock falls as its work grows.
  double block_us;    // The time that each block needs once, to load the table.
  double cold_us;     // The time that a launch needs once, unless PDL lets it start early.
};
constexpr DecoderCosts kLightDecoder{0.098, 0.256, 0.00061, 0, 0.27};
constexpr DecoderCosts kHuffmanDecoder{0.234, 0.457, 0.00127, 0.0026, 0.51};

/// The total time of things that overlap, but never perfectly. It is their p-norm, with p = 2^Squarings.
template <int Squarings, class... Times>
double overlapped(Times... times) {
  if constexpr (Squarings == 0) {
    return (times + ...);
  } else {
    return std::sqrt(overlapped<Squarings - 1>((times * times)...));
  }
}

/// How a launch's blocks fall on the SMs.
struct Occupancy {
  int waves;
  int at_once;        // The blocks on the busiest SM at one time.
  int in_all;         // The blocks on the busiest SM over the whole launch.
  bool starts_early;  // True if PDL finds room for the blocks beside a launch like this one.
  double crowding;    // Blocks that start early spread unevenly, and the busiest SM has this many more.
};

Occupancy occupancy_of(const MatrixInfo& matrix, const LaunchConfig& config, const Schedule& schedule,
                       const GpuProperties& gpu) {
  const Generation::Traits& traits = generation_of(schedule.kernel).traits;
  const int resident = std::max(resident_blocks(matrix, config, schedule, gpu), 1);
  const int cluster = config.partition.blocks_per_item();
  const std::int64_t blocks = std::int64_t{config.partition.clusters()} * cluster;
  // A cluster must fit into one GPC of about 16 SMs, and one SM in eleven is left over from those.
  constexpr int kGpcSms = 16;
  const bool needs_gpc = traits.has_clusters && cluster > 2;
  const int usable = needs_gpc ? gpu.multiprocessors * 10 / 11 : gpu.multiprocessors;
  const auto capacity = [&](int per_multiprocessor) {
    if (!needs_gpc) return usable * per_multiprocessor;
    return std::max(kGpcSms * per_multiprocessor / cluster * usable / kGpcSms, 1) * cluster;
  };
  const auto waves = static_cast<int>(ceil_div<std::int64_t>(blocks, capacity(resident)));
  // If clusters leave a gap in each GPC, some SMs get a second block before all have one.
  const int spread = std::max(static_cast<int>(ceil_div<std::int64_t>(blocks, usable)), blocks > capacity(1) ? 2 : 1);
  const int at_once = std::min(resident, spread);
  const int most = config.partition.most_blocks_on_an_sm(gpu.multiprocessors);
  const bool starts_early = traits.has_pdl && waves == 1 && at_once < resident && (most == 0 || at_once < most);
  return {waves, at_once, std::max(spread, (waves - 1) * resident + 1), starts_early,
          starts_early ? 0.965 * static_cast<double>(blocks) / (gpu.multiprocessors * at_once) : 0};
}

class Estimate {
 public:
  Estimate(const MatrixInfo& matrix, std::int64_t tokens, int groups, const Schedule& schedule,
           const GpuProperties& gpu)
      : schedule_(schedule),
        config_(configure_launch(matrix, tokens, groups, schedule)),
        occupancy_(occupancy_of(matrix, config_, schedule, gpu)),
        decoder_(multiplied_layout(matrix.layout, schedule.pipeline) == Layout::huffman ? kHuffmanDecoder
                                                                                        : kLightDecoder),
        multiprocessors_(gpu.multiprocessors),
        column_tiles_(geometry_of(matrix).column_tiles()),
        bytes_read_(static_cast<double>(matrix.packed_bytes) *
                    (groups > 1 ? std::min(1.0, static_cast<double>(tokens) / groups)
                                : ceil_div(partition_.token_tiles, partition_.band_tiles))) {}

  [[nodiscard]] double total() const {
    const double computing = busiest_sm();
    return overlapped<3>(computing, memory(computing), power()) + fixed_costs() + reduction();
  }

 private:
  [[nodiscard]] const KernelCosts& kernel() const { return generation_of(schedule_.kernel).traits.costs; }
  [[nodiscard]] double whole_units() const { return ceil_div(partition_.whole_units, partition_.cohorts); }
  /// The column tiles of the block that has the most.
  [[nodiscard]] double tiles() const {
    return whole_units() * ceil_div(partition_.part_steps, +kTileSteps) + partition_.range_start(1);
  }

  [[nodiscard]] double busiest_sm() const {
    const double all_consumers = (occupancy_.in_all + occupancy_.crowding) * consumers_;
    const double neighbours = (occupancy_.at_once + occupancy_.crowding) * consumers_;
    const double waves = occupancy_.waves;
    const double tensor_cores = all_consumers * width_ * 0.00241;
    const double busy = all_consumers * (decoder_.busy_us + width_ * kernel().busy_us_per_token);
    const double latency = waves * (decoder_.latency_us + width_ * kernel().latency_us_per_token + neighbours * 0.126);
    // With one consumer, nothing runs while it waits for the other block of the multicast pair.
    const double waiting = schedule_.multicast && partition_.consumers == 1 ? width_ * 0.00048 : 0;
    const double pace = overlapped<3>(overlapped<2>(busy, latency), tensor_cores) + waiting;

    // A ring goes round no faster than a stage is loaded and used.
    const double weights = (pace + waves * (0.69 + neighbours * 0.108)) / schedule_.stages;
    const double activations = (pace + waves * (0.177 + width_ * 0.00097 + (schedule_.multicast ? 0.4 : 0))) *
                               kTileSteps / config_.shared.activation_stages;
    return tiles() * overlapped<3>(pace, weights, activations);
  }

  /// Every SM gets the same memory bandwidth. Where a few SMs have one block more, those finish alone, at their own
  /// pace.
  [[nodiscard]] double memory(double computing) const {
    constexpr double kMemoryBytesPerUs = 3.1e6;
    const double evenly = bytes_read_ / kMemoryBytesPerUs;
    // Under PDL the same happens to a launch that leaves room for one block more than it needs.
    if (occupancy_.starts_early && occupancy_.at_once > 1) return evenly * 1.07;
    if (occupancy_.waves > 1 || partition_.blocks_per_item() > 2) return evenly;
    const double common_fraction =
        (occupancy_.at_once - 1.0) * multiprocessors_ / (partition_.clusters() * partition_.blocks_per_item());
    return std::max(evenly, evenly * common_fraction + computing / occupancy_.at_once * 0.47);
  }

  [[nodiscard]] double power() const {
    const double bytes =
        config_.shared.stage_bytes + width_ * kTileColumns * sizeof(Bf16) / partition_.multicast_blocks;
    const double all_tiles = 1.0 * partition_.items() * partition_.multicast_blocks * column_tiles_;
    return all_tiles * (consumers_ * (decoder_.power_us + width_ * 6.32e-6) + bytes * 5.88e-8);
  }

  [[nodiscard]] double fixed_costs() const {
    const double stream_k_items =
        schedule_.split == kStreamK ? (partition_.range_start(1) - 1.0) / column_tiles_ + 1 : 0;
    const double items = occupancy_.waves * (whole_units() + stream_k_items);
    // With more bytes in flight than this, some SMs starve others of bandwidth, and they finish at different times.
    constexpr double kFairBytesInFlight = 75e3;
    const double in_flight = 1.0 * occupancy_.at_once * schedule_.stages * config_.shared.stage_bytes;
    return 0.46 + (occupancy_.waves - 1) * 2.46 + items * (0.416 + consumers_ * width_ * 0.00295) +
           (occupancy_.starts_early ? 0 : decoder_.cold_us) + (schedule_.multicast ? 0.47 : 0) +
           decoder_.block_us * partition_.clusters() * partition_.blocks_per_item() +
           std::max(in_flight - kFairBytesInFlight, 0.0) * 7.7e-6 +
           std::min<double>(schedule_.stages, tiles()) * occupancy_.at_once * consumers_ * 0.11;
  }

  [[nodiscard]] double reduction() const {
    const double size = consumers_ * width_;
    if (schedule_.split == 1) return 0;
    if (schedule_.split != kStreamK) {
      return kernel().split_us + size * occupancy_.in_all * 0.0055 + schedule_.split * 0.069 +
             (schedule_.split > 2 ? 0.18 : 0);
    }
    if (partition_.chained) return size * 0.0076;
    return 1.86 + size * occupancy_.at_once * (0.00054 + ceil_div(column_tiles_, partition_.range_start(1)) * 0.003);
  }

  const Schedule& schedule_;
  const LaunchConfig config_;
  const cuda::Partition& partition_ = config_.partition;
  const Occupancy occupancy_;
  const DecoderCosts& decoder_;
  const int multiprocessors_;
  const int column_tiles_;
  const double bytes_read_;
  const double consumers_ = partition_.consumers;
  const double width_ = schedule_.tile_tokens;
};

}  // namespace

double estimated_microseconds(const MatrixInfo& matrix, std::int64_t tokens, int groups, const Schedule& schedule,
                              const GpuProperties& gpu) {
  return Estimate(matrix, tokens, groups, schedule, gpu).total();
}

}  // namespace welter
