#include "weights/schedule/fused_plan.hpp"

#include <algorithm>
#include <bit>

#include "welter/error.hpp"

namespace welter {
namespace {

using namespace cuda;
using namespace layout;

constexpr int kSlotAlignment = 128;
constexpr int kMaxBlocks = 4096;
constexpr int kMostGangClusters = 11;
constexpr int kBandTokens = 2048;

// An SM has four register files, and each warp lives in one of them.
constexpr int kRegisterFiles = 4;
constexpr int kRegistersPerFile = 16384;
constexpr int kMmaRegisters = 128;
constexpr int kReservedSharedBytes = 1024;

WgmmaWidths widths_of(const MatrixInfo& matrix, const Schedule& schedule) {
  return wgmma_widths(multiplied_layout(matrix.layout, schedule.pipeline));
}

int blocks_by_registers(const MatrixInfo& matrix, const Schedule& schedule) {
  const int registers =
      schedule.kernel == Kernel::wgmma ? widths_of(matrix, schedule).registers(schedule.tile_tokens) : kMmaRegisters;
  return kRegistersPerFile / (registers * kLanes) / ceil_div(block_threads(schedule) / kLanes, kRegisterFiles);
}

SharedPlan plan_shared(const MatrixInfo& matrix, const Schedule& schedule) {
  const Layout layout = multiplied_layout(matrix.layout, schedule.pipeline);
  const int consumers = schedule.tile_rows / kTileRows;
  const int tail_bytes = layout == Layout::dense ? 0
                                                 : matrix.max_tile_bytes - tile_plane_bytes(matrix.layout) +
                                                       kTailSlackBytes + kTilePaletteBytes;
  SharedPlan plan;
  plan.stages = schedule.stages;
  plan.activation_stages = schedule.kernel == Kernel::wgmma ? schedule.activation_stages : schedule.stages * kTileSteps;
  plan.activations = SharedPlan::kTable + (layout == matrix.layout ? static_cast<int>(matrix.table_bytes) : 0);
  plan.weights = plan.activations + plan.activation_stages * schedule.tile_tokens * kTokenStepBytes;
  plan.slot_bytes = round_up(tile_plane_bytes(layout) + tail_bytes, kSlotAlignment);
  plan.stage_bytes = consumers * plan.slot_bytes;
  plan.total_bytes = plan.weights + plan.stages * plan.stage_bytes;
  if (schedule.kernel == Kernel::wgmma && schedule.split > 1) {
    constexpr int kSquareBytes = kLanes * 4 * sizeof(float);
    const int meeting_bytes = round_up(consumers * kStrips * schedule.tile_tokens / 8, schedule.split) * kSquareBytes;
    plan.total_bytes = std::max(plan.total_bytes, SharedPlan::kTable + meeting_bytes);
  }
  return plan;
}

/// A larger gang reads the weights fewer times, but may leave clusters over.
int best_gang_clusters(int token_tiles, int clusters) {
  constexpr double kCostOfReadingAgain = 0.15;
  const auto worth = [&](int size) { return (clusters - clusters % size) * (1 - kCostOfReadingAgain / size); };
  int best = 1;
  for (int size = 2; size <= kMostGangClusters; ++size) {
    if (token_tiles % size == 0 && worth(size) > worth(best)) best = size;
  }
  return best;
}

/// Whole jobs while there is work for two more waves, so that a share is no less than a job if it can be.
void partition_stream_k(Partition& partition, int clusters, int column_tiles) {
  partition.gang_clusters = best_gang_clusters(partition.token_tiles, clusters);
  const int gangs = clusters / partition.gang_clusters;
  const int jobs = partition.items() / partition.gang_clusters;
  partition.whole_jobs = std::max(jobs / gangs - 1, 0) * gangs;
  const int tiles = (jobs - partition.whole_jobs) * column_tiles;
  partition.gangs = std::min(gangs, tiles);
  partition.share_tiles = tiles / partition.gangs;
  partition.longer_shares = tiles % partition.gangs;
  partition.chained = partition.share_tiles >= column_tiles;
}

bool within(int value, int least, int most) { return value >= least && value <= most; }

}  // namespace

Layout multiplied_layout(Layout resident, Pipeline pipeline) {
  if (pipeline == Pipeline::direct) return resident;
  return pipeline == Pipeline::palette_transcode ? Layout::palette : Layout::dense;
}

bool pipeline_applies(Layout resident, Pipeline pipeline) {
  if (pipeline == Pipeline::direct || pipeline == Pipeline::full_decode) return true;
  return resident == Layout::huffman &&
         (pipeline == Pipeline::exponent_decode || pipeline == Pipeline::palette_transcode);
}

std::optional<std::string_view> objection_to(const MatrixInfo& matrix, const Schedule& schedule,
                                             const GpuProperties& gpu) {
  const bool wgmma = schedule.kernel == Kernel::wgmma;
  if (wgmma && gpu.compute_capability != 90) return "the wgmma kernel runs only on Hopper";
  const WgmmaWidths widths = widths_of(matrix, schedule);
  if (!wgmma && !has_mma_width(schedule.tile_tokens)) return "tile_tokens must be a power of two from 8 to 64";
  if (wgmma && !widths.has(schedule.tile_tokens)) {
    return "tile_tokens must be a power of two from 8 to 256, or another width that this layout's kernel has";
  }
  if (!within(schedule.tile_rows, kTileRows, kMaxConsumers * kTileRows) || schedule.tile_rows % kTileRows != 0) {
    return "tile_rows must be 64, 128, 192 or 256";
  }
  if (wgmma && schedule.tile_rows > widths.most_consumers(schedule.tile_tokens) * kTileRows) {
    return "the tile needs more registers than an SM has";
  }
  if (!within(schedule.split, kStreamK, std::min(kMaxSplit, geometry_of(matrix).column_tiles()))) {
    return "split must be at most 8, with at least 128 columns to a part";
  }
  if (schedule.split == kStreamK && schedule.blocks == 0) return "Stream-K needs persistent blocks";
  if (!within(schedule.stages, 2, kMaxStages)) return "stages must be from 2 to 8";
  if (wgmma && !within(schedule.activation_stages, 2, kMaxActivationStages)) {
    return "activation_stages must be from 2 to 16";
  }
  if (schedule.multicast && (!wgmma || schedule.split > 1 || !is_wide(schedule.tile_tokens))) {
    return "multicast needs a tile of over 64 tokens, and no split above 1";
  }
  if (wgmma && std::max(schedule.split, schedule.multicast ? 2 : 1) > gpu.largest_cluster) {
    return "its cluster of blocks does not fit into this process's share of the GPU";
  }
  if (schedule.blocks != 0 && (!wgmma || schedule.split > 1 || !within(schedule.blocks, 2, kMaxBlocks))) {
    return "persistent blocks need the wgmma kernel and no split above 1, and must number from 2 to 4096";
  }
  if (plan_shared(matrix, schedule).total_bytes > gpu.shared_bytes_per_block) {
    return "the rings need more shared memory than an SM has";
  }
  return std::nullopt;
}

FusedPlan plan_fused(const MatrixInfo& matrix, std::int64_t tokens, int groups, const Schedule& schedule) {
  FusedPlan plan{{}, plan_shared(matrix, schedule)};
  Partition& partition = plan.partition;
  partition.consumers = schedule.tile_rows / kTileRows;
  partition.split = std::max(schedule.split, 1);
  const Geometry geometry = geometry_of(matrix);
  // The mma kernel multiplies whole tiles.
  partition.part_steps =
      round_up(ceil_div(geometry.steps(), partition.split), schedule.kernel == Kernel::mma ? kTileSteps : 1);
  partition.sharers = schedule.multicast ? 2 : 1;

  // A group may start in the middle of a tile, and each group may leave one tile of tokens part empty.
  const int group_rows = static_cast<int>(matrix.out_features) / std::max(groups, 1);
  const int straddle = groups > 1 && group_rows % kTileRows != 0 ? 1 : 0;
  partition.row_blocks = ceil_div(ceil_div(group_rows, kTileRows) + straddle, partition.consumers * partition.sharers);
  const std::int64_t token_tiles =
      std::min(tokens, ceil_div<std::int64_t>(tokens, schedule.tile_tokens) + std::max(groups - 1, 0));
  if (token_tiles * partition.row_blocks > 1 << 30)
    throw Error("the product is too large: give it fewer tokens at once");
  partition.token_tiles = static_cast<int>(token_tiles);

  partition.whole_jobs = partition.items();
  partition.gangs = partition.items();
  if (schedule.split == kStreamK) {
    partition_stream_k(partition, schedule.blocks / partition.sharers, geometry.column_tiles());
  } else if (schedule.blocks != 0) {
    partition.gangs = std::min(partition.items(), schedule.blocks / partition.sharers);
  }
  // An expert's tiles may be all but empty, so a band counts them as wide ones.
  const int band_tiles = kBandTokens / (groups > 0 ? kWideExpertTokens : schedule.tile_tokens);
  const int bands = std::max((partition.token_tiles + band_tiles / 2) / band_tiles, 1);
  partition.band_tiles = round_up(ceil_div(partition.token_tiles, bands), partition.gang_clusters);
  partition.by_band_items = Divisor(partition.band_tiles * partition.row_blocks);
  partition.by_band_tiles = Divisor(partition.band_tiles);
  partition.by_last_band_tiles = Divisor((partition.token_tiles - 1) % partition.band_tiles + 1);
  partition.by_column_tiles = Divisor(geometry.column_tiles());

  if (schedule.split == kStreamK || (schedule.kernel == Kernel::mma && schedule.split > 1)) {
    const std::size_t blocks = static_cast<std::size_t>(partition.clusters()) * partition.blocks_per_item();
    plan.partial_bytes = blocks * schedule.tile_rows * schedule.tile_tokens * sizeof(float);
    if (schedule.split == kStreamK) plan.flag_bytes = blocks * partition.consumers * kStrips * sizeof(std::uint64_t);
  }
  return plan;
}

int slot_filling_bytes(const MatrixInfo& matrix) {
  constexpr int kExtraBytes = kTailSlackBytes + kTilePaletteBytes;
  return round_up(matrix.max_tile_bytes + kExtraBytes, kSlotAlignment) - kExtraBytes;
}

int resident_blocks(const MatrixInfo& matrix, const FusedPlan& plan, const Schedule& schedule,
                    const GpuProperties& gpu) {
  return std::min(blocks_by_registers(matrix, schedule),
                  gpu.shared_bytes_per_multiprocessor / (plan.shared.total_bytes + kReservedSharedBytes));
}

}  // namespace welter
