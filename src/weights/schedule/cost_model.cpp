// The constants are fitted to timings on an H100 SXM, so that the schedule with the least estimate is close to the
// fastest; docs/kernels.md says how. Times are in microseconds, and a block's *pace* is its time for one column tile.
#include "weights/schedule/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "weights/schedule/fused_plan.hpp"

namespace welter {
namespace {

using namespace layout;

/// What one consumer's tile costs.
struct DecoderCosts {
  double busy_us;     // Of its SM.
  double latency_us;  // If it has the SM to itself.
  double power_us;    // Of the whole GPU, whose clock falls as its work grows.
  double block_us;    // And once for each block, which has a table to load.
  double cold_us;     // And once, unless PDL lets the block start early.
};
constexpr DecoderCosts kLightDecoder{0.098, 0.256, 0.00061, 0, 0.27};
constexpr DecoderCosts kHuffmanDecoder{0.234, 0.457, 0.00127, 0.0026, 0.51};

struct KernelCosts {
  double busy_us_per_token;
  double latency_us_per_token;
  double split_us;
};
constexpr KernelCosts kWgmma{0.00139, 0.00036, 0.45};
constexpr KernelCosts kMma{0.01, 0.0165, 0.86};  // Not fitted: its times for a tile, alone and on a full SM.

/// The time of things that overlap, but never perfectly: their 2^Squarings-norm.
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
  int at_once;        // Blocks on the busiest SM at one time.
  int in_all;         // And over the whole launch.
  bool starts_early;  // PDL finds room for them beside a launch like this one.
  double crowding;    // But then they are spread unevenly, and the busiest SM has this many more.
};

Occupancy occupancy_of(const MatrixInfo& matrix, const FusedPlan& plan, const Schedule& schedule,
                       const GpuProperties& gpu, bool has_pdl) {
  const int resident = std::max(resident_blocks(matrix, plan, schedule, gpu), 1);
  const int cluster = plan.partition.blocks_per_item();
  const std::int64_t blocks = std::int64_t{plan.partition.clusters()} * cluster;
  // A cluster must fit into one group of about 16 SMs, and one SM in eleven is left over from those groups.
  constexpr int kGroup = 16;
  const bool is_grouped = schedule.kernel == Kernel::wgmma && cluster > 2;
  const int usable = is_grouped ? gpu.multiprocessors * 10 / 11 : gpu.multiprocessors;
  const auto capacity = [&](int per_multiprocessor) {
    if (!is_grouped) return usable * per_multiprocessor;
    return std::max(kGroup * per_multiprocessor / cluster * usable / kGroup, 1) * cluster;
  };
  const auto waves = static_cast<int>(ceil_div<std::int64_t>(blocks, capacity(resident)));
  // Clusters that leave a gap in each group double up on some SMs before all are taken.
  const int spread = std::max(static_cast<int>(ceil_div<std::int64_t>(blocks, usable)), blocks > capacity(1) ? 2 : 1);
  const int at_once = std::min(resident, spread);
  const int most = plan.partition.most_blocks_on_an_sm(gpu.multiprocessors);
  const bool starts_early = has_pdl && waves == 1 && at_once < resident && (most == 0 || at_once < most);
  return {waves, at_once, std::max(spread, (waves - 1) * resident + 1), starts_early,
          starts_early ? 0.965 * static_cast<double>(blocks) / (gpu.multiprocessors * at_once) : 0};
}

class Estimate {
 public:
  Estimate(const MatrixInfo& matrix, std::int64_t tokens, int groups, const Schedule& schedule,
           const GpuProperties& gpu)
      : schedule_(schedule),
        plan_(plan_fused(matrix, tokens, groups, schedule)),
        occupancy_(occupancy_of(matrix, plan_, schedule, gpu, is_wgmma())),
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
  [[nodiscard]] bool is_wgmma() const { return schedule_.kernel == Kernel::wgmma; }
  [[nodiscard]] const KernelCosts& kernel() const { return is_wgmma() ? kWgmma : kMma; }
  [[nodiscard]] double whole_jobs() const { return ceil_div(partition_.whole_jobs, partition_.gangs); }
  /// Of the block with the most.
  [[nodiscard]] double tiles() const {
    return whole_jobs() * ceil_div(partition_.part_steps, +kTileSteps) + partition_.share_start(1);
  }

  [[nodiscard]] double busiest_sm() const {
    const double all_consumers = (occupancy_.in_all + occupancy_.crowding) * consumers_;
    const double neighbours = (occupancy_.at_once + occupancy_.crowding) * consumers_;
    const double waves = occupancy_.waves;
    const double tensor_cores = all_consumers * width_ * 0.00241;
    const double busy = all_consumers * (decoder_.busy_us + width_ * kernel().busy_us_per_token);
    const double latency = waves * (decoder_.latency_us + width_ * kernel().latency_us_per_token + neighbours * 0.126);
    // A lone consumer has no other to fill its waits for the partner block.
    const double waiting = schedule_.multicast && partition_.consumers == 1 ? width_ * 0.00048 : 0;
    const double pace = overlapped<3>(overlapped<2>(busy, latency), tensor_cores) + waiting;

    // A ring goes round no faster than a stage is loaded and used.
    const double weights = (pace + waves * (0.69 + neighbours * 0.108)) / schedule_.stages;
    const double activations = (pace + waves * (0.177 + width_ * 0.00097 + (schedule_.multicast ? 0.4 : 0))) *
                               kTileSteps / plan_.shared.activation_stages;
    return tiles() * overlapped<3>(pace, weights, activations);
  }

  /// SMs get equal shares of memory's speed. Where a few have one block more, those finish alone, at their own pace.
  [[nodiscard]] double memory(double computing) const {
    constexpr double kMemoryBytesPerUs = 3.1e6;
    const double evenly = bytes_read_ / kMemoryBytesPerUs;
    // Under PDL that also befalls a launch which leaves room for one block more than it needs.
    if (occupancy_.starts_early && occupancy_.at_once > 1) return evenly * 1.07;
    if (occupancy_.waves > 1 || partition_.blocks_per_item() > 2) return evenly;
    const double common_share =
        (occupancy_.at_once - 1.0) * multiprocessors_ / (partition_.clusters() * partition_.blocks_per_item());
    return std::max(evenly, evenly * common_share + computing / occupancy_.at_once * 0.47);
  }

  [[nodiscard]] double power() const {
    const double bytes = plan_.shared.stage_bytes + width_ * kTileColumns * sizeof(Bf16) / partition_.sharers;
    const double all_tiles = 1.0 * partition_.items() * partition_.sharers * column_tiles_;
    return all_tiles * (consumers_ * (decoder_.power_us + width_ * 6.32e-6) + bytes * 5.88e-8);
  }

  [[nodiscard]] double fixed_costs() const {
    const double shared_items = schedule_.split == kStreamK ? (partition_.share_start(1) - 1.0) / column_tiles_ + 1 : 0;
    const double items = occupancy_.waves * (whole_jobs() + shared_items);
    // With more in flight than this, some SMs starve others of memory, and finish apart.
    constexpr double kFairBytesInFlight = 75e3;
    const double in_flight = 1.0 * occupancy_.at_once * schedule_.stages * plan_.shared.stage_bytes;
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
    return 1.86 + size * occupancy_.at_once * (0.00054 + ceil_div(column_tiles_, partition_.share_start(1)) * 0.003);
  }

  const Schedule& schedule_;
  const FusedPlan plan_;
  const cuda::Partition& partition_ = plan_.partition;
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
