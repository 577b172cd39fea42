#include "weights/cuda/backend.hpp"

// A CPU-only build compiles this file to nothing, since a CMake target needs a source.
#ifdef WELTER_HAS_CUDA
#include "base/cuda/launch.hpp"

namespace welter::cuda {
namespace {

using namespace layout;

constexpr int kEncodeWarps = kEncodeThreads / kLanes;

LaunchShape decode_shape(const Sections& matrix, const Queue& queue, int multiprocessors) {
  const int all = gpu_properties(queue.device).multiprocessors;
  const int most = multiprocessors > 0 ? std::min(multiprocessors, all) : all;
  return {blocks_for(matrix.geometry.tiles(), kDecodeThreads / kTileThreads, most), kDecodeThreads};
}

LaunchShape element_shape(std::int64_t elements) { return {blocks_for(elements, kElementThreads), kElementThreads}; }

class GpuBackend final : public Backend {
 public:
  void choose_palettes(const EncodeArrays& arrays, const Queue& queue) const override {
    launch(choose_palettes_kernel(), {blocks_for(arrays.padded_rows(), kEncodeWarps), kEncodeThreads}, queue, arrays);
  }

  void count_symbols(const EncodeArrays& arrays, std::uint64_t* symbol_counts, const Queue& queue) const override {
    // Few enough blocks that merging their counts is cheap.
    const int most = 4 * gpu_properties(queue.device).multiprocessors;
    launch(count_symbols_kernel(), {blocks_for(arrays.strips(), kEncodeWarps, most), kEncodeThreads}, queue, arrays,
           symbol_counts);
  }

  void measure_strips(const EncodeArrays& arrays, const Queue& queue) const override {
    launch(measure_strips_kernel(arrays.layout), {blocks_for(arrays.strips(), kEncodeWarps), kEncodeThreads}, queue,
           arrays);
  }

  void write_strips(const EncodeArrays& arrays, const Queue& queue) const override {
    launch(write_strips_kernel(arrays.layout), {blocks_for(arrays.strips(), kEncodeWarps), kEncodeThreads}, queue,
           arrays);
  }

  void zero(std::span<std::byte> bytes, const Queue& queue) const override {
    const DeviceGuard guard(queue.device);
    check(cudaMemsetAsync(bytes.data(), 0, bytes.size(), stream_of(queue)), "clearing memory");
  }

  void decode(const Sections& matrix, Bf16* weights, const Queue& queue, int multiprocessors) const override {
    launch(decode_kernel(matrix.layout), decode_shape(matrix, queue, multiprocessors), queue, matrix, weights);
  }

  void transcode(const Sections& matrix, Layout target, std::byte* codes, const Queue& queue,
                 int multiprocessors) const override {
    launch(transcode_kernel(target), decode_shape(matrix, queue, multiprocessors), queue, matrix, codes);
  }

  void gather_rows(const Sections& matrix, std::span<const std::int64_t> rows, Bf16* out,
                   const Queue& queue) const override {
    const std::int64_t count = std::ssize(rows);
    launch(gather_rows_kernel(matrix.layout), element_shape(count * matrix.geometry.column_tiles() * kRowThreads),
           queue, matrix, rows.data(), count, out);
  }
};

}  // namespace

const Backend& backend() {
  static const GpuBackend instance;
  return instance;
}

void copy_rows(const RowMap& map, const Queue& queue) {
  launch(copy_rows_kernel(), element_shape(map.rows * map.to_columns), queue, map);
}

void apply_swiglu(Epilogue epilogue, const RowMap& map, const Queue& queue) {
  if (epilogue == Epilogue::swiglu)
    return launch(swiglu_kernel(), element_shape(map.rows * map.to_columns), queue, map);
  constexpr std::int64_t kMostBlockRows = 1024;
  // The gates and ups are a contiguous part of a workspace, so they are aligned whenever the outputs are.
  const bool wide = map.to_columns % kWideSwigluOutputs == 0 && map.to_stride % kWideSwigluOutputs == 0 &&
                    reinterpret_cast<std::uintptr_t>(map.to) % (kWideSwigluOutputs * sizeof(Bf16)) == 0;
  const auto kernel = following_swiglu_kernel(wide);
  const dim3 grid(blocks_for(map.to_columns / (wide ? kWideSwigluOutputs : 1), kElementThreads),
                  blocks_for(map.rows, 1, kMostBlockRows));
  launch(kernel, {.grid = grid, .threads = kElementThreads, .pdl = takes_pdl(kernel, queue.device)}, queue, map,
         epilogue);
}

}  // namespace welter::cuda
#endif
