// The `block` layout, a reference design: 256 consecutive weights of a row have one base exponent.
//
// The low plane holds sign and mantissa, and the code plane each exponent's distance from the base. A block whose
// exponents span more than 15 is *raw*: its base is 0, and the upper halves of its exponents are in the tails.
#pragma once

#include "weights/layout/code.hpp"

namespace welter::layout {

inline constexpr int kBlockTiles = 2;
inline constexpr int kBlockColumns = kBlockTiles * kTileColumns;
/// A raw block adds this many bytes to the tail of each of its tiles.
inline constexpr int kRawTileBytes = kTileColumns / 2;

/// The headers of the blocks in a tile's 64 rows. A block spans two tiles, so both use the same headers.
struct BlockGroup {
  static constexpr std::uint16_t kRaw = 0x100;

  std::uint16_t headers[kTileRows];  ///< The base, or kRaw.
  Word offsets[kTileRows];           ///< How many raw blocks come before this one in the matrix.

  [[nodiscard]] WELTER_HOST_DEVICE static std::int64_t section_bytes(const Geometry& geometry) {
    return position(geometry, 0, round_up(geometry.column_tiles(), +kBlockTiles));
  }
  /// Where a tile's group is, in bytes from the first.
  [[nodiscard]] WELTER_HOST_DEVICE static std::int64_t position(const Geometry& geometry, int row_tile,
                                                                int column_tile) {
    return geometry.tile_index(row_tile, column_tile / kBlockTiles) * std::int64_t{sizeof(BlockGroup)};
  }

  /// The headers of a thread's two rows, in the halves of a word.
  [[nodiscard]] WELTER_HOST_DEVICE static Word thread_headers(const std::byte* group, int thread) {
    return load<Word>(group, thread / kRowThreads);
  }
  [[nodiscard]] WELTER_HOST_DEVICE static Word offset(const std::byte* group, int row) {
    return load<Word>(group + offsetof(BlockGroup, offsets), row);
  }

  /// Returns where a tile's tail starts and ends, in units of kRawTileBytes. The first tile's whole tail comes before
  /// the second's.
  [[nodiscard]] WELTER_HOST_DEVICE static Words<2> raw_range(const std::byte* group, int column_tile) {
    const Word first = offset(group, 0);
    const Word raw_blocks = offset(group, kTileRows - 1) + load<std::uint16_t>(group, kTileRows - 1) / kRaw - first;
    const Word start = first * kBlockTiles + column_tile % kBlockTiles * raw_blocks;
    return {{start, start + raw_blocks}};
  }

  /// The index in a tile's tail of the two words that a thread has for one raw row in one step.
  [[nodiscard]] WELTER_HOST_DEVICE static int raw_index(const std::byte* group, int row, int step, int thread) {
    return (static_cast<int>(offset(group, row) - offset(group, 0)) * kTileSteps + step) * kRowThreads +
           thread % kRowThreads;
  }
};

/// A word of the code plane or of the tail holds four exponent bits of each weight of two quads. The first quad's are
/// in the low half of each byte.
struct BlockCode {
  static constexpr Layout kLayout = Layout::block;
  static constexpr std::string_view kName = "block";
  static constexpr bool kRanked = false;
  static constexpr bool kHasTails = true;
  static constexpr bool kHasTable = false;
  static constexpr int kWords = kStepQuads / 2;
  using CodePlane = Plane<kWords>;
  using TileHeader = BlockGroup;

  static constexpr Word kEachByte = 0x01010101;
  static constexpr Word kLowHalves = 0x0f * kEachByte;
  static constexpr Word kTopBits = 0x80 * kEachByte;

  [[nodiscard]] WELTER_HOST_DEVICE static Word quad_of(Word word, int which) { return word >> 4 * which & kLowHalves; }

  /// Takes the top bit of each byte from `top`, and the other bits from `rest`.
  [[nodiscard]] WELTER_HOST_DEVICE static Word blend(Word top, Word rest) {
    return (top & kTopBits) | (rest & ~kTopBits);
  }

  [[nodiscard]] WELTER_HOST_DEVICE static StepWeights decode(const TileBytes& tile, int step, int thread) {
    const Word headers = BlockGroup::thread_headers(tile.header, thread);
    const Words<kWords> code = CodePlane::read(tile.codes, step, thread);
    QuadWords exponents;
    WELTER_UNROLL
    for (int quad = 0; quad < kStepQuads; ++quad) {
      exponents[quad] = quad_of(code[quad / 2], row_of(quad)) + pick_bytes(headers, 0, 0x2222 * row_of(quad));
    }
    WELTER_UNROLL
    for (int row = 0; row < 2; ++row) {
      if ((headers >> 16 * row & BlockGroup::kRaw) == 0) continue;
      const auto upper =
          load<Words<2>>(tile.tail, BlockGroup::raw_index(tile.header, first_row_of(thread) + row, step, thread));
      WELTER_UNROLL
      for (int index = 0; index < kWords; ++index)
        exponents[2 * index + row] |= quad_of(upper[index / 2], index % 2) << 4;
    }
    const QuadWords rest = LowPlane::read(tile.low, step, thread);
    StepWeights weights;
    WELTER_UNROLL
    for (int quad = 0; quad < kStepQuads; ++quad) {
      weights.low[quad] = blend(exponents[quad] << 7, rest[quad]);
      weights.high[quad] = blend(rest[quad], exponents[quad] >> 1);
    }
    return weights;
  }

  [[nodiscard]] WELTER_HOST_DEVICE static Words<2> tail_range(const std::byte* group, int column_tile) {
    constexpr Word kUnits = kRawTileBytes / kTailUnitBytes;
    const Words<2> raw = BlockGroup::raw_range(group, column_tile);
    return {{raw[0] * kUnits, raw[1] * kUnits}};
  }

  /// Writes the headers of the blocks that start in this strip.
  WELTER_HOST_DEVICE static void measure_strip(const StripSource<BlockCode>& source) {
    constexpr int kStripRows = kTileRows / kStrips;
    constexpr int kTopExponent = 255;
    constexpr int kWidestSpan = 15;
    const EncodeArrays& arrays = source.arrays;
    if (source.column_tile % kBlockTiles != 0) return;
    const Geometry& geometry = arrays.geometry;
    std::byte* group = arrays.tile_headers + BlockGroup::position(geometry, source.row_tile, source.column_tile);
    for (int tile_row = source.strip * kStripRows; tile_row < (source.strip + 1) * kStripRows; ++tile_row) {
      const std::int64_t row = source.row_tile * kTileRows + tile_row;
      const int first_column = source.column_tile * kTileColumns;
      const int end_column =
          row < geometry.out_features ? std::min(first_column + kBlockColumns, geometry.in_features) : 0;
      const auto largest_exponent = [&](int flipped_bits) {
        return max_over_lanes([&](int lane) {
          int largest = 0;
          for (int column = first_column + lane; column < end_column; column += kLanes) {
            largest =
                std::max(largest, (arrays.weights[row * geometry.in_features + column] >> 7 & 0xff) ^ flipped_bits);
          }
          return largest;
        });
      };
      // Padding decodes to the base, which must therefore be finite.
      const int base = std::min(largest_exponent(kTopExponent) ^ kTopExponent, kTopExponent - kWidestSpan);
      const auto header =
          static_cast<std::uint16_t>(largest_exponent(0) - base > kWidestSpan ? BlockGroup::kRaw : base);
      for_lanes([&](int lane) {
        if (lane == 0) store(group, tile_row, header);
      });
    }
  }

  WELTER_HOST_DEVICE static void write_strip(const StripSource<BlockCode>& source) {
    const EncodeArrays& arrays = source.arrays;
    const std::byte* group =
        arrays.tile_headers + BlockGroup::position(arrays.geometry, source.row_tile, source.column_tile);
    std::byte* tail = arrays.tails + std::int64_t{BlockGroup::raw_range(group, source.column_tile)[0]} * kRawTileBytes;
    for_lanes([&](int lane) {
      const int thread = source.thread(lane);
      const Word headers = BlockGroup::thread_headers(group, thread);
      for (int step = 0; step < source.steps; ++step) {
        const StepWeights weights = source.weights(lane, step, {});
        QuadWords rest;
        Words<kWords> code{};
        Words<2> upper[2] = {};
        WELTER_UNROLL
        for (int quad = 0; quad < kStepQuads; ++quad) {
          const int row = row_of(quad);
          const int base = static_cast<int>(headers >> 16 * row & 0xff);
          rest[quad] = blend(weights.high[quad], weights.low[quad]);
          WELTER_UNROLL
          for (int weight = 0; weight < 4; ++weight) {
            const Word distance = std::max((weights.weight(quad, weight) >> 7 & 0xff) - base, 0);
            code[quad / 2] |= (distance & 15) << (8 * weight + 4 * row);
            upper[row][quad / 4] |= distance >> 4 << (8 * weight + quad / 2 % 2 * 4);
          }
        }
        source.write_planes(lane, step, rest, code);
        WELTER_UNROLL
        for (int row = 0; row < 2; ++row) {
          if ((headers >> 16 * row & BlockGroup::kRaw) == 0) continue;
          store(tail, BlockGroup::raw_index(group, first_row_of(thread) + row, step, thread), upper[row]);
        }
      }
    });
  }

  static std::int64_t place_tails(std::span<BlockGroup> groups, const Geometry& geometry, MatrixInfo& info) {
    std::int64_t raw_blocks = 0;
    int most_in_group = 0;
    int index = 0;
    for (BlockGroup& group : groups) {
      const int first_column_tile = index++ / geometry.row_tiles() * kBlockTiles;
      int in_group = 0;
      for (int row = 0; row < kTileRows; ++row) {
        group.offsets[row] = static_cast<Word>(raw_blocks + in_group);
        in_group += group.headers[row] / BlockGroup::kRaw;
      }
      raw_blocks += in_group;
      most_in_group = std::max(most_in_group, in_group);
      if (in_group > 0) info.verbatim_tiles += std::min(kBlockTiles, geometry.column_tiles() - first_column_tile);
    }
    info.max_tile_bytes += most_in_group * kRawTileBytes;
    return raw_blocks * kBlockTiles * kRawTileBytes;
  }
};

}  // namespace welter::layout
