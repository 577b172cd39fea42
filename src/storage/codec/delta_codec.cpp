#include "storage/codec/delta_codec.hpp"

#include <algorithm>

#include "storage/codec/delta_plan.hpp"
#include "storage/codec/float_plan.hpp"
#include "storage/codec/rans.hpp"

namespace welter::codec {
namespace {

enum ScaleLists : std::uint8_t { kRowScales = 1, kColumnScales = 2 };

ScoreRange scores_of_class(std::span<const std::uint8_t> lowest_scores, std::size_t index) {
  return {lowest_scores[index],
          static_cast<std::uint8_t>(index + 1 < lowest_scores.size() ? lowest_scores[index + 1] - 1 : 0xff)};
}

/// Adds the scales to the scores of the values from `first` on.
void add_scales(const Scales& scales, std::size_t first, MutableBytes scores) {
  if (scales.rows.empty() && scales.columns.empty()) return;
  auto* next = reinterpret_cast<std::uint8_t*>(scores.data());
  for (std::size_t at = scales.first_column + first, left = scores.size(); left > 0;) {
    const std::size_t column = at % scales.row_values;
    const std::size_t count = std::min(left, scales.row_values - column);
    const std::uint8_t row_scale = scales.rows.empty() ? 0 : scales.rows[at / scales.row_values];
    if (scales.columns.empty()) {
      for (std::size_t i = 0; i < count; ++i) next[i] += row_scale;
    } else {
      const std::uint8_t* column_scales = &scales.columns[column];
      for (std::size_t i = 0; i < count; ++i) next[i] += row_scale + column_scales[i];
    }
    next += count;
    at += count;
    left -= count;
  }
}

void write_scales(const std::vector<std::uint8_t>& scales, ByteWriter& out) {
  std::byte* pairs = out.extend(ceil_div<std::size_t>(scales.size(), 2));
  for (std::size_t at = 0; at < scales.size(); ++at) pairs[at / 2] |= std::byte{scales[at]} << at % 2 * 4;
}

std::vector<std::uint8_t> read_scales(Bytes chunk, std::uint32_t offset, std::size_t count) {
  std::vector<std::uint8_t> scales(offset == 0 ? 0 : count);
  for (std::size_t at = 0; at < scales.size(); ++at) {
    scales[at] = scale_at(reinterpret_cast<const std::uint8_t*>(&chunk[offset]), at);
  }
  return scales;
}

std::uint64_t row_count(const DeltaChunkMap& map) {
  return ceil_div<std::uint64_t>(std::uint64_t{map.first_column} + map.coded_values, map.row_values);
}

Grid read_grid(ByteReader& in) {
  const Grid grid = {in.read<std::uint8_t>(), in.read<std::uint8_t>(), in.read<std::uint8_t>(),
                     in.read<std::uint8_t>()};
  expect(grid.value_bytes == 1 || grid.value_bytes == 2 || grid.value_bytes == 4, "a chunk's value size is unknown");
  const int exponent_bits = static_cast<int>(8 * grid.value_bytes - 1 - grid.zero_bits - grid.mantissa_bits);
  expect(exponent_bits >= 4 && exponent_bits <= 8 && grid.floor_exponent >> exponent_bits == 0,
         "a chunk's fields do not fit its values");
  return grid;
}

}  // namespace

void encode_differences(const Kernels& kernels, Bytes original, Bytes base, const Contents& contents,
                        std::vector<std::byte>& chunk) {
  const std::size_t count = original.size() / contents.float_bytes / kLanes * kLanes;
  const Bytes values = original.first(count * contents.float_bytes);
  const Grid grid = plan_grid(kernels, values, base, contents);

  thread_local std::array<std::vector<std::byte>, 4> buffers;
  const MutableBytes symbols = scratch_of(buffers[0], count);
  const MutableBytes scores = scratch_of(buffers[1], count);
  const MutableBytes places = scratch_of(buffers[2], values.size() + kMarginBytes);
  const std::uint64_t place_bits =
      kernels.delta.split(grid, base.data(), values.data(), count, symbols.data(), places.data());
  const Scales scales = plan_scales(symbols, contents);
  kernels.delta.score(grid, base.data(), count, scores.data());
  add_scales(scales, 0, scores);
  const std::vector<std::uint8_t> lowest_scores = plan_classes(symbols, scores);

  Bytes sorted = symbols;
  std::vector<Stretch> stretches(lowest_scores.size());
  if (stretches.size() > 1) {
    const MutableBytes room = scratch_of(buffers[3], kMarginBytes + count).last(count);
    std::byte* end = std::to_address(room.end());
    for (std::size_t index = stretches.size(); index-- > 0;) {
      end = kernels.delta.take_class(scores_of_class(lowest_scores, index), scores.data(), symbols.data(), count, end);
      stretches[index].first = end - room.data();
    }
    sorted = room;
  }
  for (std::size_t index = 0; index < stretches.size(); ++index) {
    const std::size_t end = index + 1 < stretches.size() ? stretches[index + 1].first : count;
    stretches[index].counts = sample_symbols(sorted.first(end).subspan(stretches[index].first), count);
  }

  chunk.clear();
  ByteWriter out(chunk);
  for (const std::uint32_t field : {grid.value_bytes, grid.zero_bits, grid.mantissa_bits, grid.floor_exponent}) {
    out.write<std::uint8_t>(field);
  }
  const bool has_rows = stretches.size() > 1 && !scales.rows.empty();
  const bool has_columns = stretches.size() > 1 && !scales.columns.empty();
  out.write<std::uint32_t>(scales.row_values);
  out.write<std::uint32_t>(scales.first_column);
  out.write<std::uint8_t>((has_rows ? kRowScales : 0) | (has_columns ? kColumnScales : 0));
  if (has_rows) write_scales(scales.rows, out);
  if (has_columns) write_scales(scales.columns, out);
  out.write<std::uint8_t>(stretches.size());
  for (std::size_t index = 1; index < stretches.size(); ++index) {
    out.write<std::uint8_t>(lowest_scores[index]);
    out.write<std::uint32_t>(stretches[index].first);
  }
  write_stream(kernels, stretches, sorted, out);
  out.append(original.subspan(values.size()));
  out.append(places.first(ceil_div<std::uint64_t>(place_bits, 8)));
}

DeltaChunkMap map_differences(Bytes chunk, std::size_t original_bytes) {
  ByteReader in(chunk);
  DeltaChunkMap map;
  map.grid = read_grid(in);
  map.coded_values = original_bytes / map.grid.value_bytes / kLanes * kLanes;
  expect(map.coded_values > 0, "a chunk has too few values for differences");
  map.row_values = in.read<std::uint32_t>();
  map.first_column = in.read<std::uint32_t>();
  const auto lists = in.read<std::uint8_t>();
  expect(map.first_column < map.row_values && map.row_values <= kMaxRowValues && lists <= (kRowScales | kColumnScales),
         "a chunk's rows are out of range");
  const auto take_scales = [&](std::uint64_t count) { return in.take(ceil_div<std::uint64_t>(count, 2)).data(); };
  if ((lists & kRowScales) != 0) map.row_scales_offset = take_scales(row_count(map)) - chunk.data();
  if ((lists & kColumnScales) != 0) map.column_scales_offset = take_scales(map.row_values) - chunk.data();

  Classes& classes = map.classes;
  classes.count = in.read<std::uint8_t>();
  expect(classes.count >= 1 && classes.count <= kMaxClasses, "a chunk has no classes, or too many");
  for (std::uint32_t index = 1; index < classes.count; ++index) {
    map.lowest_scores[index] = in.read<std::uint8_t>();
    classes.firsts[index] = in.read<std::uint32_t>();
    expect(map.lowest_scores[index] > map.lowest_scores[index - 1] &&
               classes.firsts[index] >= classes.firsts[index - 1] && classes.firsts[index] <= map.coded_values,
           "a chunk's classes are out of order");
  }
  classes.firsts[classes.count] = map.coded_values;
  map.stream = map_stream(in, map.coded_values, &classes);
  map.rest_offset = in.position();
  map.rest_bytes = in.take(original_bytes - std::size_t{map.coded_values} * map.grid.value_bytes).size();
  map.places_offset = in.position();
  map.places_bytes = in.remaining();
  return map;
}

void decode_differences(const Kernels& kernels, Bytes chunk, Bytes base, MutableBytes original) {
  const DeltaChunkMap map = map_differences(chunk, original.size());
  const Classes& classes = map.classes;
  const Scales scales = {map.row_values, map.first_column, read_scales(chunk, map.row_scales_offset, row_count(map)),
                         read_scales(chunk, map.column_scales_offset, map.row_values)};

  // Both lists are padded, so that even a damaged block cannot read past their buffers.
  thread_local std::array<std::vector<std::byte>, 3> buffers;
  const MutableBytes sorted = scratch_of(buffers[0], map.coded_values + kBlockSymbols + kMarginBytes);
  const MutableBytes places = scratch_of(buffers[1], map.places_bytes + 4 * kBlockSymbols + kMarginBytes);
  std::ranges::copy(chunk.subspan(map.places_offset), places.begin());
  StreamDecoder stream(kernels, map.stream, chunk, buffers[2]);
  stream.decode(classes, sorted.first(map.coded_values));
  stream.finish();

  std::array<const std::byte*, kMaxClasses> nexts = {};
  for (std::uint32_t index = 0; index < classes.count; ++index) nexts[index] = &sorted[classes.firsts[index]];
  alignas(64) std::array<std::byte, kBlockSymbols> scores;
  alignas(64) std::array<std::byte, kBlockSymbols> symbols = {};
  std::uint64_t bit_offset = 0;
  for (std::size_t first = 0; first < map.coded_values; first += kBlockSymbols) {
    const std::size_t count = std::min(kBlockSymbols, map.coded_values - first);
    const std::size_t at = first * map.grid.value_bytes;
    if (classes.count > 1) {
      kernels.delta.score(map.grid, &base[at], count, scores.data());
      add_scales(scales, first, std::span(scores).first(count));
      for (std::uint32_t index = 0; index < classes.count; ++index) {
        nexts[index] = kernels.delta.place_class(scores_of_class({map.lowest_scores, classes.count}, index),
                                                 scores.data(), nexts[index], count, symbols.data());
        expect(nexts[index] <= &sorted[classes.firsts[index + 1]], "a class has too few symbols");
      }
    }
    bit_offset = kernels.delta.join(map.grid, &base[at], classes.count > 1 ? symbols.data() : &sorted[first], count,
                                    places.data(), bit_offset, &original[at]);
    expect(bit_offset <= std::uint64_t{8} * map.places_bytes, "a chunk's places end too soon");
  }
  expect(ceil_div<std::uint64_t>(bit_offset, 8) == map.places_bytes, "a chunk has places left over");
  std::ranges::copy(chunk.subspan(map.rest_offset, map.rest_bytes), original.last(map.rest_bytes).begin());
}

}  // namespace welter::codec
