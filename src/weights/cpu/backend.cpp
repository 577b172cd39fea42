#include "weights/cpu/backend.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "base/thread_pool.hpp"
#include "base/threads.hpp"
#include "weights/cpu/kernels.hpp"
#include "weights/layout/tile_decoder.hpp"

namespace welter::cpu {
namespace {

using namespace layout;

template <class Body>
void parallel_for(std::int64_t count, const Queue& queue, const Body& body) {
#pragma omp parallel for schedule(static) num_threads(thread_count(queue)) if (count > 1)
  for (std::int64_t index = 0; index < count; ++index) body(index);
}

/// Calls `body` with the first and the end of ranges that together cover `count` indices. Encoding is a part of
/// loading, so it runs on the threads that read the weights. Decoding stays with OpenMP, as the products around it do.
template <class Body>
void encode_ranges(std::int64_t count, const Queue& queue, const Body& body) {
  constexpr std::int64_t kRangesPerThread = 16;
  constexpr std::int64_t kShortestRange = 16;
  const int threads = thread_count(queue);
  const std::int64_t length = std::max(count / (kRangesPerThread * threads), kShortestRange);
  run_tasks(ceil_div(count, length), threads, [&](std::size_t range) {
    const std::int64_t first = static_cast<std::int64_t>(range) * length;
    body(first, std::min(first + length, count));
  });
}

template <class Body>
void encode_each(std::int64_t count, const Queue& queue, const Body& body) {
  encode_ranges(count, queue, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t index = first; index < end; ++index) body(index);
  });
}

/// Calls `body` with a decoder for every thread of every tile.
template <class Code, class Body>
void for_tiles(const Sections& matrix, const Queue& queue, const Body& body) {
  const Geometry& geometry = matrix.geometry;
  parallel_for(geometry.tiles(), queue, [&](std::int64_t tile) {
    const auto row_tile = static_cast<int>(tile / geometry.column_tiles());
    const auto column_tile = static_cast<int>(tile % geometry.column_tiles());
    for (int thread = 0; thread < kTileThreads; ++thread) {
      auto decoder = decoder_at<Code>(matrix, row_tile, column_tile, thread);
      body(decoder, row_tile, column_tile);
    }
  });
}

class CpuBackend final : public Backend {
 public:
  void choose_palettes(const EncodeArrays& arrays, const Queue& queue) const override {
    encode_each(arrays.padded_rows(), queue, [&](std::int64_t row) {
      std::array<int, kClasses> counts{};
      if (row < arrays.geometry.out_features) {
        std::for_each_n(arrays.weights + row * arrays.geometry.in_features, arrays.geometry.in_features,
                        [&](Bf16 weight) { ++counts[class_of(weight)]; });
      }
      write_palette(arrays, static_cast<int>(row), counts.data());
    });
  }

  void count_symbols(const EncodeArrays& arrays, std::uint64_t* symbol_counts, const Queue& queue) const override {
    std::mutex mutex;
    encode_ranges(arrays.strips(), queue, [&](std::int64_t first, std::int64_t end) {
      std::array<std::uint64_t, kSymbols> counts{};
      for (std::int64_t strip = first; strip < end; ++strip) {
        for_symbols(arrays, strip, [&](Word symbol) { ++counts[symbol]; });
      }
      const std::scoped_lock lock(mutex);
      for (int symbol = 0; symbol < kSymbols; ++symbol) symbol_counts[symbol] += counts[symbol];
    });
  }

  void measure_strips(const EncodeArrays& arrays, const Queue& queue) const override {
    with_code(arrays.layout, [&]<class Code>(Code) {
      encode_each(arrays.strips(), queue, [&](std::int64_t strip) { measure_strip<Code>(arrays, strip); });
    });
  }

  void write_strips(const EncodeArrays& arrays, const Queue& queue) const override {
    with_code(arrays.layout, [&]<class Code>(Code) {
      encode_each(arrays.strips(), queue, [&](std::int64_t strip) { write_strip<Code>(arrays, strip); });
    });
  }

  void zero(std::span<std::byte> bytes, const Queue& /*queue*/) const override {
    std::ranges::fill(bytes, std::byte{});
  }

  void decode(const Sections& matrix, Bf16* weights, const Queue& queue, int /*multiprocessors*/) const override {
    const Kernels& kernels = best_kernels();
    parallel_for(matrix.geometry.row_tiles(), queue, [&](std::int64_t row_tile) {
      kernels.decode({&matrix, static_cast<int>(row_tile), 1}, weights);
    });
  }

  void transcode(const Sections& matrix, Layout target, std::byte* codes, const Queue& queue,
                 int /*multiprocessors*/) const override {
    const auto transcode_to = [&]<class Target>(Target) {
      for_tiles<HuffmanCode>(matrix, queue, [&](auto& decoder, int row_tile, int column_tile) {
        const std::int64_t first_step = matrix.geometry.step_index(row_tile, column_tile);
        decoder.template transcode<Target>(codes + first_step * Target::CodePlane::kStepBytes);
      });
    };
    target == Layout::dense ? transcode_to(DenseCode{}) : transcode_to(PaletteCode{});
  }

  void gather_rows(const Sections& matrix, std::span<const std::int64_t> rows, Bf16* out,
                   const Queue& queue) const override {
    const Geometry& geometry = matrix.geometry;
    for (const std::int64_t row : rows) {
      if (row < 0 || row >= geometry.out_features) {
        throw Error(fmt::format("row {} is out of range for a matrix of {} rows", row, geometry.out_features));
      }
    }
    with_code(matrix.layout, [&]<class Code>(Code) {
      parallel_for(std::ssize(rows), queue, [&](std::int64_t index) {
        for (int column_tile = 0; column_tile < geometry.column_tiles(); ++column_tile) {
          for (int part = 0; part < kRowThreads; ++part) {
            decode_row_part<Code>(matrix, static_cast<int>(rows[index]), column_tile, part,
                                  out + index * geometry.in_features);
          }
        }
      });
    });
  }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace welter::cpu
