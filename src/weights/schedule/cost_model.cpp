// The cost model of Hopper's kernel. Times are in microseconds, and a block's *pace* is its time for one column tile.
#include "weights/schedule/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "weights/cuda/sm90/relay.hpp"
#include "weights/schedule/fitted_costs.hpp"
#include "weights/schedule/launch_config.hpp"

namespace welter {
namespace {

using namespace layout;

/// The share of its peak bandwidth that the memory delivers.
constexpr double kMemoryEfficiency = 3100.0 / 3352;

/// What handing the accumulator on adds to the relay kernel's pace. It has been timed only on an H200.
constexpr double kHandOver = 0.04;
constexpr double kHandOverPerToken = 0.002;

/// Takes the constants of the card whose memory brings an SM about as many bytes in a cycle as this GPU's does.
const FittedCosts& costs_for(const GpuProperties& gpu) {
  const double as_if_fitted = gpu.memory_gigabytes_per_second * FittedCosts::kMultiprocessors *
                              FittedCosts::kMegahertz / gpu.multiprocessors / gpu.clock_megahertz;
  return 2 * as_if_fitted < kH100Costs.gigabytes_per_second + kH200Costs.gigabytes_per_second ? kH100Costs : kH200Costs;
}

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
  double crowding;    // Blocks that start early spread unevenly, and the busiest SM has up to this many more.
};

Occupancy occupancy_of(const MatrixInfo& matrix, const LaunchConfig& config, const Schedule& schedule,
                       const GpuProperties& gpu) {
  const int resident = std::max(resident_blocks(matrix, config, schedule, gpu), 1);
  const int cluster = config.partition.cluster_blocks();
  const std::int64_t blocks = config.partition.blocks();
  // A cluster must fit into one GPC of about 16 SMs, and one SM in eleven is left over from those.
  constexpr int kGpcSms = 16;
  const bool needs_gpc = cluster > 2;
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
  const bool starts_early = waves == 1 && at_once < resident && (most == 0 || at_once < most);
  return {waves, at_once, std::max(spread, (waves - 1) * resident + 1), starts_early,
          starts_early ? static_cast<double>(blocks) / (gpu.multiprocessors * at_once) : 0};
}

class Estimate {
 public:
  Estimate(const GemmProblem& problem, const Schedule& schedule) : problem_(problem), schedule_(schedule) {}

  [[nodiscard]] double total() const {
    const double computing = is_relay_ ? relay() : busiest_sm();
    const double main_loop = costs_.overlaps_closely ? overlapped<3>(computing, memory(computing), power())
                                                     : overlapped<2>(computing, memory(computing), power());
    return (main_loop + fixed_costs() + reduction()) / speed_;
  }

 private:
  [[nodiscard]] double whole_units() const { return ceil_div(partition_.whole_units, partition_.cohorts); }
  /// The column tiles of the block that has the most.
  [[nodiscard]] double tiles() const {
    return whole_units() * ceil_div(partition_.part_steps, +kTileSteps) + partition_.range_start(1);
  }

  /// The pace on an SM that has `all_consumers` in the whole launch, and `neighbours` at one time.
  [[nodiscard]] double pace_of(double all_consumers, double neighbours) const {
    const double tensor_cores = all_consumers * width_ * costs_.tensor_cores_per_token;
    const double busy = all_consumers * (decoder_.busy + width_ * costs_.busy_per_token);
    const double latency = occupancy_.waves * (decoder_.latency + width_ * costs_.latency_per_token +
                                               neighbours * costs_.latency_per_neighbour);
    return overlapped<3>(overlapped<2>(busy, latency), tensor_cores);
  }

  [[nodiscard]] double busiest_sm() const {
    const double crowding = occupancy_.crowding * costs_.crowding;
    const double neighbours = (occupancy_.at_once + crowding) * consumers_;
    const double waves = occupancy_.waves;
    // With one consumer, nothing runs while it waits for the other block of the multicast pair.
    const double waiting = schedule_.multicast && partition_.consumers == 1 ? width_ * costs_.waiting_per_token : 0;
    const double pace = pace_of((occupancy_.in_all + crowding) * consumers_, neighbours) + waiting;

    // A ring goes round no faster than a stage is loaded and used.
    const double weights =
        (pace + waves * (costs_.weights_latency + neighbours * costs_.weights_per_neighbour)) / schedule_.stages;
    const double refill = costs_.activations_latency + width_ * costs_.activations_per_token +
                          (schedule_.multicast ? costs_.activations_by_multicast : 0);
    const double activations = (pace + waves * refill) * kTileSteps / config_.shared.activation_stages;
    return tiles() * overlapped<3>(pace, weights, activations);
  }

  /// The warpgroups of a relay share an SM as consumers do, and each takes a part of the tiles.
  [[nodiscard]] double relay() const {
    constexpr int kWarpgroups = cuda::kRelayWarpgroups;
    // The other estimates for `huffman` run about this much above its times, and this one must rank among them.
    const double scale = layout_ == Layout::huffman ? 1.2 : 1;
    return scale * tiles() * (pace_of(kWarpgroups, kWarpgroups) / kWarpgroups + kHandOver + width_ * kHandOverPerToken);
  }

  /// Every SM gets the same memory bandwidth. Where a few SMs have one block more, those finish alone, at their own
  /// pace.
  [[nodiscard]] double memory(double computing) const {
    const double bytes =
        static_cast<double>(problem_.matrix.packed_bytes) * ceil_div(partition_.token_tiles, partition_.band_tiles);
    const double evenly = bytes * speed_ / (problem_.gpu.memory_gigabytes_per_second * 1e3 * kMemoryEfficiency);
    // Under PDL the same happens to a launch that leaves room for one block more than it needs.
    if (occupancy_.starts_early && occupancy_.at_once > 1) return evenly * (1 + costs_.crowded_memory);
    if (occupancy_.waves > 1 || partition_.cluster_blocks() > 2) return evenly;
    const double common_fraction = (occupancy_.at_once - 1.0) * problem_.gpu.multiprocessors / blocks_;
    return std::max(evenly, evenly * common_fraction + computing / occupancy_.at_once * costs_.stragglers);
  }

  [[nodiscard]] double power() const {
    const double bytes =
        config_.shared.stage_bytes + width_ * kTileColumns * sizeof(Bf16) / partition_.multicast_blocks;
    const double all_tiles = 1.0 * partition_.items() * partition_.multicast_blocks * column_tiles_;
    return all_tiles *
           (consumers_ * (decoder_.power + width_ * costs_.power_per_token) + bytes * costs_.power_per_byte);
  }

  [[nodiscard]] double fixed_costs() const {
    const double stream_k_items =
        schedule_.split == kStreamK ? (partition_.range_start(1) - 1.0) / column_tiles_ + 1 : 0;
    const double items = occupancy_.waves * (whole_units() + stream_k_items);
    const double in_flight = 1.0 * occupancy_.at_once * schedule_.stages * config_.shared.stage_bytes;
    return costs_.launch + (occupancy_.waves - 1) * costs_.later_wave +
           items * (costs_.item + consumers_ * width_ * costs_.item_per_output) +
           (occupancy_.starts_early ? 0 : decoder_.cold) + (schedule_.multicast ? costs_.multicast : 0) +
           decoder_.block * blocks_ + std::max(in_flight - costs_.fair_bytes, 0.0) * costs_.per_unfair_byte +
           std::min<double>(is_relay_ ? cuda::kRelayStages : schedule_.stages, tiles()) * occupancy_.at_once *
               consumers_ * costs_.filling_a_stage;
  }

  [[nodiscard]] double reduction() const {
    const double size = consumers_ * width_;
    if (schedule_.split == 1) return 0;
    if (partition_.splits_in_cluster) {
      return costs_.split + size * occupancy_.in_all * costs_.split_per_output +
             schedule_.split * costs_.split_per_part + (schedule_.split > 2 ? costs_.split_past_two_parts : 0);
    }
    if (partition_.chained) return size * costs_.chain_per_output;
    const int parts =
        schedule_.split == kStreamK ? ceil_div(column_tiles_, partition_.range_start(1)) : schedule_.split;
    return costs_.stream_k +
           size * occupancy_.at_once * (costs_.stream_k_per_output + parts * costs_.stream_k_per_part_output);
  }

  const GemmProblem& problem_;
  const Schedule& schedule_;
  const FittedCosts& costs_ = costs_for(problem_.gpu);
  /// All parts of the estimate are times at the fitted cards' clock. This GPU's clock is so many times as fast.
  const double speed_ = problem_.gpu.clock_megahertz / FittedCosts::kMegahertz;
  const LaunchConfig config_ = configure_launch(problem_.matrix, problem_.tokens, 0, schedule_);
  const cuda::Partition& partition_ = config_.partition;
  const Layout layout_ = multiplied_layout(problem_.matrix.layout, schedule_.pipeline);
  const bool is_relay_ = cuda::takes_relay(layout_, schedule_, partition_, problem_.gpu);
  const Occupancy occupancy_ =
      is_relay_ ? Occupancy{1, 1, 1, false, 0} : occupancy_of(problem_.matrix, config_, schedule_, problem_.gpu);
  const DecoderCosts& decoder_ = layout_ == Layout::huffman ? costs_.huffman : costs_.light;
  const int column_tiles_ = geometry_of(problem_.matrix).column_tiles();
  const double blocks_ = static_cast<double>(partition_.blocks());
  const double consumers_ = partition_.consumers;
  const double width_ = schedule_.tile_tokens;
};

}  // namespace

double fitted_microseconds(const GemmProblem& problem, const Schedule& schedule) {
  return Estimate(problem, schedule).total();
}

}  // namespace welter
