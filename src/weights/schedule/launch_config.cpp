#include "weights/schedule/launch_config.hpp"

#include <algorithm>

#include "base/stand_in.hpp"
#include "welter/error.hpp"

namespace welter {
namespace {

using namespace cuda;
using namespace layout;

constexpr int kTileAlignment = 128;
constexpr int kMaxBlocks = 4096;
constexpr int kMostParts = 16;
constexpr int kMostCohortClusters = 11;
constexpr int kBandTokens = 2048;

// An SM has four register files, and each warp lives in one of them.
constexpr int kRegisterFiles = 4;
constexpr int kRegistersPerFile = 16384;

int blocks_by_registers(const MatrixInfo& matrix, const Schedule& schedule) {
  const Generation& generation = generation_of(schedule.kernel);
  const Layout layout = multiplied_layout(matrix.layout, schedule.pipeline);
  const int registers = generation.registers(layout, schedule.tile_tokens);
  const int warps = generation.block_threads(layout, schedule.tile_rows / kTileRows, schedule.tile_tokens) / kLanes;
  return kRegistersPerFile / (registers * kLanes) / ceil_div(warps, kRegisterFiles);
}

/// A larger cohort reads the weights fewer times, but may leave some clusters idle.
int best_cohort_clusters(int token_tiles, int clusters) {
  constexpr double kCostOfReadingAgain = 0.15;
  const auto worth = [&](int size) { return (clusters - clusters % size) * (1 - kCostOfReadingAgain / size); };
  int best = 1;
  for (int size = 2; size <= kMostCohortClusters; ++size) {
    if (token_tiles % size == 0 && worth(size) > worth(best)) best = size;
  }
  return best;
}

/// Work units are taken whole for as long as two more waves of them remain. That makes each Stream-K range at least as
/// long as a unit, where that is possible.
void partition_stream_k(Partition& partition, int clusters, int column_tiles) {
  partition.cohort_clusters = best_cohort_clusters(partition.token_tiles, clusters);
  const int cohorts = clusters / partition.cohort_clusters;
  const int units = partition.items() / partition.cohort_clusters;
  partition.whole_units = std::max(units / cohorts - 1, 0) * cohorts;
  const int tiles = (units - partition.whole_units) * column_tiles;
  partition.cohorts = std::min(cohorts, tiles);
  partition.range_tiles = tiles / partition.cohorts;
  partition.longer_ranges = tiles % partition.cohorts;
  partition.chained = partition.range_tiles >= column_tiles;
}

bool splits_in_cluster(const Schedule& schedule) {
  return generation_of(schedule.kernel).traits.has_clusters && schedule.split > 1 && !schedule.adds_in_workspace;
}

bool within(int value, int least, int most) { return value >= least && value <= most; }

}  // namespace

SharedOffsets Generation::shared_offsets(const MatrixInfo& matrix, const Schedule& schedule) const {
  const Layout layout = multiplied_layout(matrix.layout, schedule.pipeline);
  const int consumers = schedule.tile_rows / kTileRows;
  const int tail_bytes = layout == Layout::dense ? 0
                                                 : matrix.max_tile_bytes - tile_plane_bytes(matrix.layout) +
                                                       kTailSlackBytes + kTilePaletteBytes;
  SharedOffsets shared;
  shared.stages = schedule.stages;
  shared.activation_stages = traits.has_activation_ring ? schedule.activation_stages : schedule.stages * kTileSteps;
  shared.activations = SharedOffsets::kTable + (layout == matrix.layout ? static_cast<int>(matrix.table_bytes) : 0);
  shared.weights = shared.activations + shared.activation_stages * schedule.tile_tokens * kTokenStepBytes;
  shared.consumer_bytes = round_up(tile_plane_bytes(layout) + tail_bytes, kTileAlignment);
  shared.stage_bytes = consumers * shared.consumer_bytes;
  shared.total_bytes = shared.weights + shared.stages * shared.stage_bytes;
  if (splits_in_cluster(schedule)) {
    // The parts of a split-K are added up in the memory that held the rings.
    constexpr int kFragmentBytes = kLanes * 4 * sizeof(float);
    const int reduction_bytes =
        round_up(consumers * kStrips * schedule.tile_tokens / 8, schedule.split) * kFragmentBytes;
    shared.total_bytes = std::max(shared.total_bytes, SharedOffsets::kTable + reduction_bytes);
  }
  return shared;
}

Objection objection_to(const MatrixInfo& matrix, const Schedule& schedule) {
  const Generation& generation = generation_of(schedule.kernel);
  const Generation::Traits& traits = generation.traits;
  if (!within(schedule.tile_rows, kTileRows, kMaxConsumers * kTileRows) || schedule.tile_rows % kTileRows != 0) {
    return "tile_rows must be 64, 128, 192 or 256";
  }
  const Layout layout = multiplied_layout(matrix.layout, schedule.pipeline);
  if (const Objection own = generation.objection_to_schedule(layout, schedule)) return own;
  if (!within(schedule.split, kStreamK, std::min(kMostParts, geometry_of(matrix).column_tiles()))) {
    return "split must be at most 16, with at least 128 columns to a part";
  }
  if (schedule.split == kStreamK && schedule.blocks == 0) return "Stream-K needs persistent blocks";
  if (!within(schedule.stages, traits.sensible_stages.front(), kMaxStages))
    return "stages must be from 2 to 8, or 1 in the mma kernel";
  if (schedule.multicast && (!traits.has_clusters || schedule.split > 1 || !is_wide(schedule.tile_tokens))) {
    return "multicast needs a tile of over 64 tokens, and no split above 1";
  }
  if (schedule.blocks != 0 && (schedule.split > 1 || !within(schedule.blocks, 2, kMaxBlocks))) {
    return "persistent blocks need no split above 1, and must number from 2 to 4096";
  }
  return std::nullopt;
}

Objection objection_to(const MatrixInfo& matrix, const Schedule& schedule, const GpuProperties& gpu) {
  const Generation& generation = generation_of(schedule.kernel);
  if (const Objection to_gpu = generation.objection_to_gpu(gpu)) return to_gpu;
  if (const Objection on_any_gpu = objection_to(matrix, schedule)) return on_any_gpu;
  if ((splits_in_cluster(schedule) ? schedule.split : schedule.multicast ? 2 : 0) > gpu.largest_cluster) {
    return "its cluster of blocks does not fit into the part of the GPU that this process may use";
  }
  if (generation.shared_offsets(matrix, schedule).total_bytes > gpu.shared_bytes_per_block) {
    return "the rings need more shared memory than an SM has";
  }
  return std::nullopt;
}

LaunchConfig configure_launch(const MatrixInfo& matrix, std::int64_t tokens, int groups, const Schedule& schedule) {
  const Generation::Traits& traits = generation_of(schedule.kernel).traits;
  LaunchConfig config{{}, generation_of(schedule.kernel).shared_offsets(matrix, schedule)};
  Partition& partition = config.partition;
  partition.consumers = schedule.tile_rows / kTileRows;
  partition.split = std::max(schedule.split, 1);
  partition.splits_in_cluster = splits_in_cluster(schedule);
  const Geometry geometry = geometry_of(matrix);
  partition.part_steps = ceil_div(geometry.steps(), partition.split);
  partition.multicast_blocks = schedule.multicast ? 2 : 1;

  // A group may start in the middle of a tile, and each group may leave one tile of tokens part empty.
  const int group_rows = static_cast<int>(matrix.out_features) / std::max(groups, 1);
  const int straddle = groups > 1 && group_rows % kTileRows != 0 ? 1 : 0;
  partition.row_blocks =
      ceil_div(ceil_div(group_rows, kTileRows) + straddle, partition.consumers * partition.multicast_blocks);
  const std::int64_t token_tiles =
      std::min(tokens, ceil_div<std::int64_t>(tokens, schedule.tile_tokens) + std::max(groups - 1, 0));
  if (token_tiles * partition.row_blocks > 1 << 30)
    throw Error("the product is too large: give it fewer tokens at once");
  partition.token_tiles = static_cast<int>(token_tiles);

  partition.whole_units = partition.items();
  partition.cohorts = partition.items();
  if (schedule.split == kStreamK) {
    partition_stream_k(partition, schedule.blocks / partition.multicast_blocks, geometry.column_tiles());
  } else if (schedule.blocks != 0) {
    partition.cohorts = std::min(partition.items(), schedule.blocks / partition.multicast_blocks);
  }
  // An expert's tiles may be almost empty, so a band counts each of them as a wide one.
  const int band_tiles = groups > 0 && is_wide(schedule.tile_tokens)
                             ? traits.wide_expert_band_tiles
                             : kBandTokens / (groups > 0 ? kWideExpertTokens : schedule.tile_tokens);
  const int bands = std::max((partition.token_tiles + band_tiles / 2) / band_tiles, 1);
  partition.band_tiles = round_up(ceil_div(partition.token_tiles, bands), partition.cohort_clusters);
  partition.by_band_items = Divisor(partition.band_tiles * partition.row_blocks);
  partition.by_band_tiles = Divisor(partition.band_tiles);
  partition.by_last_band_tiles = Divisor((partition.token_tiles - 1) % partition.band_tiles + 1);
  partition.by_column_tiles = Divisor(geometry.column_tiles());

  if (schedule.split == kStreamK || (schedule.split > 1 && !partition.splits_in_cluster)) {
    const std::size_t blocks = partition.blocks();
    config.partial_bytes = blocks * schedule.tile_rows * schedule.tile_tokens * sizeof(float);
    config.flag_bytes = blocks * partition.consumers * kStrips * sizeof(std::uint64_t);
  }
  return config;
}

int stage_filling_bytes(const MatrixInfo& matrix) {
  constexpr int kExtraBytes = kTailSlackBytes + kTilePaletteBytes;
  return round_up(matrix.max_tile_bytes + kExtraBytes, kTileAlignment) - kExtraBytes;
}

int resident_blocks(const MatrixInfo& matrix, const LaunchConfig& config, const Schedule& schedule,
                    const GpuProperties& gpu) {
  return std::min(blocks_by_registers(matrix, schedule),
                  gpu.shared_bytes_per_multiprocessor / (config.shared.total_bytes + kReservedSharedBytes));
}

}  // namespace welter
