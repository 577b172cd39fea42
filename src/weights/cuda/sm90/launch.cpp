#include "base/cuda/launch.hpp"

#include <cudaTypedefs.h>

#include <algorithm>

#include "weights/cuda/gemm/grid.hpp"
#include "weights/cuda/sm90/gemm.hpp"
#include "weights/cuda/sm90/kernels.hpp"
#include "weights/cuda/sm90/relay.hpp"

namespace welter::cuda::sm90 {
namespace {

/// The function is looked up through the runtime, so that the library does not link the driver.
PFN_cuTensorMapEncodeTiled_v12000 tensor_map_encoder() {
  static void* const function = [] {
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault),
          "looking for the driver's tensor maps");
    return found;
  }();
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

/// An array with a row of `width` values for each token. TMA moves it in boxes whose rows are swizzled in 64 or 128
/// bytes.
struct TokenRows {
  const Bf16* first;
  std::int64_t stride;
  int width;
  int tokens;

  [[nodiscard]] CUtensorMap map(int box_width, int box_tokens) const {
    const std::array sizes{static_cast<cuuint64_t>(width), static_cast<cuuint64_t>(tokens)};
    const cuuint64_t stride_bytes = stride * sizeof(Bf16);
    const std::array box{static_cast<cuuint32_t>(box_width), static_cast<cuuint32_t>(box_tokens)};
    const std::array<cuuint32_t, 2> element_steps{1, 1};
    CUtensorMap map;
    const CUresult status =
        tensor_map_encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<Bf16*>(first), sizes.data(),
                             &stride_bytes, box.data(), element_steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                             box_width * sizeof(Bf16) == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) {
      throw Error("the CUDA driver refused the address or stride of x or y (error " + std::to_string(status) + ")");
    }
    return map;
  }
};

/// An expert's tokens can end anywhere, so its boxes are small. In a plain product, TMA clips the last box at the end
/// of y.
int output_box_tokens(const GemmArguments& arguments, int tile_tokens) {
  constexpr int kVectorValues = 16 / sizeof(Bf16);
  const Output& output = arguments.output;
  const Groups& groups = arguments.groups;
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(output.y) % 16 == 0 && output.stride % kVectorValues == 0 &&
                          output_width(groups.rows, output.epilogue) % kVectorValues == 0;
  if (!is_wide(tile_tokens) || arguments.partition.splits_in_cluster || !is_aligned) return 0;
  if (groups.token_ends == nullptr) return box_tokens(tile_tokens);
  return groups.rows % layout::kTileRows == 0 ? kMinTileTokens : 0;
}

TensorMaps tensor_maps(const GemmArguments& arguments, int tile_tokens, Device device) {
  const DeviceGuard guard(device);
  TensorMaps maps;
  if (arguments.groups.token_ends == nullptr) {
    const TokenRows x{arguments.x, arguments.x_stride, arguments.matrix.geometry.in_features, arguments.tokens};
    maps.activations = x.map(layout::kStepColumns, box_tokens(tile_tokens));
    const int last_tokens = arguments.tokens % box_tokens(tile_tokens);
    maps.last_activations = last_tokens == 0 ? maps.activations : x.map(layout::kStepColumns, last_tokens);
  }
  if (const Output& output = arguments.output; output.box_tokens != 0) {
    const TokenRows y{output.y, output.stride, output_width(arguments.groups.rows, output.epilogue), arguments.tokens};
    maps.outputs = y.map(output_width(layout::kTileRows, output.epilogue), output.box_tokens);
  }
  return maps;
}

void allow_largest_cluster(WgmmaKernel kernel, Device device) {
  const DeviceGuard guard(device);
  check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "allowing a kernel large clusters");
}

}  // namespace

int largest_cluster(Device device) {
  const DeviceGuard guard(device);
  const WgmmaKernel widest = wgmma_kernel(Layout::palette, kMaxInstructionTokens);
  allow_largest_cluster(widest, device);
  const auto* kernel = reinterpret_cast<const void*>(widest);
  const int shared_bytes = gpu_properties(device).shared_bytes_per_block;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "raising a kernel's shared memory");
  const cudaLaunchConfig_t config{
      dim3(kLargestCluster), dim3(layout::kTileThreads), static_cast<std::size_t>(shared_bytes), nullptr, nullptr, 0};
  int blocks = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config), "asking how large a cluster fits");
  return std::clamp(blocks, 1, kLargestCluster);
}

void launch_gemm(GemmArguments arguments, const Schedule& schedule, const Queue& queue) {
  const Partition& partition = arguments.partition;
  const int cluster = partition.cluster_blocks();
  LaunchShape shape{grid_of(partition), block_threads(partition.consumers), arguments.shared.total_bytes};
  shape.clustered = cluster > 1;
  shape.pdl = schedule.pdl;
  const GpuProperties& gpu = gpu_properties(queue.device);
  if (const int most = partition.most_blocks_on_an_sm(gpu.multiprocessors); shape.pdl && most != 0) {
    shape.shared_bytes = std::max(shape.shared_bytes, gpu.shared_bytes_per_multiprocessor / (most + 1));
  }
  arguments.output.box_tokens = output_box_tokens(arguments, schedule.tile_tokens);
  const bool is_grouped = arguments.groups.token_ends != nullptr;
  if (is_grouped && is_wide(schedule.tile_tokens)) shape.threads += gathering_threads(schedule.tile_tokens);
  WgmmaKernel kernel =
      follows_engine(arguments.output.epilogue) || arguments.scales != nullptr
          ? (is_grouped ? following_experts_kernel : following_wgmma_kernel)(schedule.tile_tokens)
          : (is_grouped ? experts_kernel : wgmma_kernel)(arguments.matrix.layout, schedule.tile_tokens);
  if (!is_grouped && takes_relay(arguments.matrix.layout, schedule, partition, gpu)) {
    kernel = relay_kernel(arguments.matrix.layout, schedule.tile_tokens);
    arguments.shared = relay_offsets(arguments.shared, schedule.tile_tokens);
    shape.threads = block_threads(kRelayWarpgroups);
    shape.shared_bytes = std::max(arguments.shared.total_bytes, gpu.shared_bytes_per_multiprocessor / 2);
  }
  if (cluster > kMaxSplit) allow_largest_cluster(kernel, queue.device);
  launch(kernel, shape, queue, tensor_maps(arguments, schedule.tile_tokens, queue.device), arguments);
}

}  // namespace welter::cuda::sm90
