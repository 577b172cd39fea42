// Applying a stored difference chunk to its base with warps. It is written over simt/warp.hpp, so tests run it
// without a GPU.
//
// First the stream is decoded, like a float chunk's, to symbols in the order of their classes. Then a warp takes each
// tile of values three times, since where its symbols and its places start depends on all the tiles before it.
#pragma once

#include "storage/codec/delta_format.hpp"
#include "storage/cuda/stored_warp.hpp"

namespace welter::cuda {

struct StoredDifferences {
  codec::DeltaChunkMap map;
  const std::uint8_t* stored = nullptr;
  std::uint8_t* scratch = nullptr;  ///< Of `scratch_bytes(map)`.
  std::uint8_t* out = nullptr;      ///< Holds the base, and is aligned to the size of a value.
};

inline constexpr std::uint32_t kTileValues = 1024;
/// For each tile, the values in each class and then the bits in their places.
inline constexpr std::uint32_t kTileTotals = codec::kMaxClasses + 1;

WELTER_HOST_DEVICE std::uint32_t tile_count(const codec::DeltaChunkMap& map) {
  return ceil_div(map.coded_values, kTileValues);
}

// Scratch holds what the stream needs, with its symbols first; then a byte for each value; then the totals.
WELTER_HOST_DEVICE std::uint32_t notes_offset(const codec::DeltaChunkMap& map) {
  return map.coded_values + 2 * list_room(map.stream);
}
inline std::size_t scratch_bytes(const codec::DeltaChunkMap& map) {
  return notes_offset(map) + map.coded_values +
         round_up(tile_count(map) * kTileTotals * sizeof(std::uint32_t), sizeof(WideWord));
}

/// The chunk's stream, as plane 1 of a float chunk, which has no escapes. `on_device` is where the decoder sees
/// `chunk`.
inline StoredChunk as_stream(const StoredDifferences& chunk, const StoredDifferences* on_device) {
  StoredChunk stream = {{}, chunk.stored, chunk.scratch, nullptr, &on_device->map.classes};
  stream.map.coded_values = chunk.map.coded_values;
  stream.map.planes[1] = chunk.map.stream;
  return stream;
}

namespace stored {

enum class Pass { count_classes, place_symbols, move_values };

template <class T>
class TileOfDifferences {
 public:
  WELTER_HOST_DEVICE TileOfDifferences(const StoredDifferences& chunk, std::uint32_t tile)
      : chunk_(chunk),
        map_(chunk.map),
        cells_(map_.grid),
        tile_(tile),
        tiles_(tile_count(map_)),
        first_(tile * kTileValues),
        end_(tile + 1 < tiles_ ? first_ + kTileValues : map_.coded_values),
        values_(reinterpret_cast<T*>(chunk.out)),
        notes_(chunk.scratch + notes_offset(map_)),
        totals_(reinterpret_cast<std::uint32_t*>(notes_ + map_.coded_values)) {}

  /// Writes each value's class to scratch memory.
  WELTER_HOST_DEVICE bool count_classes() const {
    std::uint32_t counts[codec::kMaxClasses] = {};
    for (std::uint32_t row = first_; row < end_; row += kThreads) {
      PerLane<std::uint32_t> classes;
      for_lanes([&](int thread) { notes_[row + thread] = classes[thread] = class_of(row + thread); });
      WELTER_UNROLL
      for (std::uint32_t index = 0; index < codec::kMaxClasses; ++index) {
        counts[index] += count_ones(lanes_where([&](int thread) { return classes[thread] == index; }));
      }
    }
    WELTER_UNROLL
    for (std::uint32_t index = 0; index < codec::kMaxClasses; ++index) set_total(index, counts[index]);
    return true;
  }

  /// Replaces each of those classes with the value's symbol.
  WELTER_HOST_DEVICE bool place_symbols() const {
    std::uint32_t nexts[codec::kMaxClasses] = {};
    WELTER_UNROLL
    for (std::uint32_t index = 0; index < codec::kMaxClasses; ++index) {
      if (index < map_.classes.count) nexts[index] = map_.classes.firsts[index] + total_before(index);
    }
    PerLane<int> bits{};
    for (std::uint32_t row = first_; row < end_; row += kThreads) {
      PerLane<std::uint32_t> classes;
      PerLane<std::uint32_t> ranks{};
      for_lanes([&](int thread) { classes[thread] = notes_[row + thread]; });
      WELTER_UNROLL
      for (std::uint32_t index = 0; index < codec::kMaxClasses; ++index) {
        const std::uint32_t members = lanes_where([&](int thread) { return classes[thread] == index; });
        for_lanes([&](int thread) {
          if (classes[thread] == index) ranks[thread] = nexts[index] + lanes_before(members, thread);
        });
        nexts[index] += count_ones(members);
      }
      for_lanes([&](int thread) {
        const std::uint8_t symbol = ranks[thread] < map_.coded_values ? chunk_.scratch[ranks[thread]] : 0;
        notes_[row + thread] = symbol;
        bits[thread] += count_ones(place_of(row + thread, symbol).mask);
      });
    }
    set_total(codec::kMaxClasses, simt::sum_over_lanes([&](int thread) { return bits[thread]; }));
    bool is_sound = true;
    WELTER_UNROLL
    for (std::uint32_t index = 0; index < codec::kMaxClasses; ++index) {
      if (is_last() && index < map_.classes.count) is_sound &= nexts[index] == map_.classes.firsts[index + 1];
    }
    return is_sound;
  }

  WELTER_HOST_DEVICE bool move_values() const {
    std::uint32_t bit_offset = total_before(codec::kMaxClasses);
    for (std::uint32_t row = first_; row < end_; row += kThreads) {
      PerLane<Place> places;
      PerLane<std::uint32_t> offsets;
      for_lanes([&](int thread) {
        places[thread] = place_of(row + thread, notes_[row + thread]);
        offsets[thread] = bit_offset;
      });
      // A running sum of the lanes' sizes, a binary digit at a time.
      WELTER_UNROLL
      for (std::uint32_t digit = 1; digit <= 8 * sizeof(T); digit *= 2) {
        const std::uint32_t have =
            lanes_where([&](int thread) { return (count_ones(places[thread].mask) & digit) != 0; });
        for_lanes([&](int thread) { offsets[thread] += digit * lanes_before(have, thread); });
        bit_offset += digit * count_ones(have);
      }
      for_lanes([&](int thread) {
        const Place& place = places[thread];
        values_[row + thread] = place.first + ((bits_at(offsets[thread]) & place.mask) << place.shift);
      });
    }
    if (!is_last()) return true;
    for_lanes([&](int thread) {
      for (std::uint32_t byte = thread; byte < map_.rest_bytes; byte += kThreads) {
        chunk_.out[map_.coded_values * sizeof(T) + byte] = chunk_.stored[map_.rest_offset + byte];
      }
    });
    return ceil_div(bit_offset, 8U) == map_.places_bytes;
  }

 private:
  /// A value is `first`, plus its field of the places shifted up.
  struct Place {
    std::uint32_t first, mask, shift;
  };

  [[nodiscard]] WELTER_HOST_DEVICE bool is_last() const { return tile_ + 1 == tiles_; }

  [[nodiscard]] WELTER_HOST_DEVICE std::uint32_t class_of(std::uint32_t index) const {
    const std::uint32_t at = map_.first_column + index;
    std::uint32_t score = cells_.score_of(values_[index]);
    if (map_.row_scales_offset != 0)
      score += codec::scale_at(chunk_.stored + map_.row_scales_offset, at / map_.row_values);
    if (map_.column_scales_offset != 0) {
      score += codec::scale_at(chunk_.stored + map_.column_scales_offset, at % map_.row_values);
    }
    std::uint32_t found = 0;
    while (found + 1 < map_.classes.count && score >= map_.lowest_scores[found + 1]) ++found;
    return found;
  }

  [[nodiscard]] WELTER_HOST_DEVICE Place place_of(std::uint32_t index, std::uint32_t symbol) const {
    if (symbol == codec::kEscapeSymbol) return {0, T(~T{0}), 0};
    const T cell = cells_.cell_of(values_[index]) + symbol - codec::kUnmovedSymbol;
    const auto span = cells_.span_of(cell);
    return {cells_.value_of(cell, span.first), span.mask, map_.grid.zero_bits};
  }

  /// Reads at least as many bits of the places as a value has. Bits past the end are zeros.
  [[nodiscard]] WELTER_HOST_DEVICE std::uint32_t bits_at(std::uint32_t bit_offset) const {
    std::uint64_t window = 0;
    WELTER_UNROLL
    for (std::uint32_t byte = 0; byte <= sizeof(T); ++byte) {
      const std::uint32_t at = bit_offset / 8 + byte;
      if (at < map_.places_bytes) window |= std::uint64_t{chunk_.stored[map_.places_offset + at]} << 8 * byte;
    }
    return static_cast<std::uint32_t>(window >> bit_offset % 8);
  }

  WELTER_HOST_DEVICE void set_total(std::uint32_t kind, std::uint32_t total) const {
    for_lanes([&](int thread) {
      if (thread == 0) totals_[kind * tiles_ + tile_] = total;
    });
  }
  [[nodiscard]] WELTER_HOST_DEVICE std::uint32_t total_before(std::uint32_t kind) const {
    return simt::sum_over_lanes([&](int thread) {
      std::uint32_t sum = 0;
      for (std::uint32_t tile = thread; tile < tile_; tile += kThreads) sum += totals_[kind * tiles_ + tile];
      return static_cast<int>(sum);
    });
  }

  const StoredDifferences& chunk_;
  const codec::DeltaChunkMap& map_;
  codec::Cells<T> cells_;
  std::uint32_t tile_, tiles_, first_, end_;
  T* values_;
  std::uint8_t* notes_;
  std::uint32_t* totals_;
};

template <Pass kPass, class T>
WELTER_HOST_DEVICE bool pass_over(const TileOfDifferences<T>& tile) {
  if (kPass == Pass::count_classes) return tile.count_classes();
  if (kPass == Pass::place_symbols) return tile.place_symbols();
  return tile.move_values();
}

/// One warp's part in a pass, which starts once the one before has finished every tile. False if the chunk is unsound.
template <Pass kPass>
WELTER_HOST_DEVICE bool pass_over_tile(const StoredDifferences& chunk, std::uint32_t tile) {
  if (chunk.map.grid.value_bytes == 1) return pass_over<kPass>(TileOfDifferences<std::uint8_t>(chunk, tile));
  if (chunk.map.grid.value_bytes == 2) return pass_over<kPass>(TileOfDifferences<std::uint16_t>(chunk, tile));
  return pass_over<kPass>(TileOfDifferences<std::uint32_t>(chunk, tile));
}

}  // namespace stored
}  // namespace welter::cuda
