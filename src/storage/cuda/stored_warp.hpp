// Decoding a stored float chunk with warps. It is written over simt/warp.hpp, so tests run it without a GPU.
//
// A warp decodes one rANS stream to scratch memory, each thread taking four of its lanes. Then any number of threads
// join symbols and tails into values.
#pragma once

#include <cstddef>

#include "base/simt/warp.hpp"
#include "storage/codec/float_format.hpp"

namespace welter::cuda {

/// Memory that a `ByteQueue` reads must be readable, in whole words of this size, around both of its ends.
struct alignas(16) WideWord {
  std::uint64_t halves[2];
};

struct StoredChunk {
  codec::FloatChunkMap map;
  const std::uint8_t* stored = nullptr;
  std::uint8_t* scratch = nullptr;          ///< Of `scratch_offset(map, every plane)` bytes.
  std::uint8_t* out = nullptr;              ///< Aligned to the size of a value.
  const codec::Classes* classes = nullptr;  ///< For the stream of a difference chunk.
};

/// Each coded plane has room for its symbols, then for two lists that its levels alternate between.
WELTER_HOST_DEVICE std::uint32_t list_room(const codec::PlaneMap& plane) {
  return round_up<std::uint32_t>(plane.levels[0].list_size, sizeof(WideWord));
}

WELTER_HOST_DEVICE std::uint32_t scratch_offset(const codec::FloatChunkMap& map, int plane) {
  std::uint32_t offset = 0;
  for (int before = 0; before < plane; ++before) {
    if (map.planes[before].level_count > 0) offset += map.coded_values + 2 * list_room(map.planes[before]);
  }
  return offset;
}

namespace stored {

using simt::count_ones;
using simt::for_lanes;
using simt::lanes_before;
using simt::lanes_where;
using simt::PerLane;

inline constexpr int kThreads = 32;
inline constexpr int kParts = codec::kLanes / kThreads;
inline constexpr std::uint32_t kWindowWords = 4 * kThreads;

WELTER_HOST_DEVICE void meet() {
#ifdef __CUDA_ARCH__
  __syncwarp();
#endif
}

struct alignas(4) Slot {
  std::uint8_t symbol, frequency, first_slot, defers;
};

/// One warp's shared memory.
struct WarpMemory {
  WideWord refill_window[kWindowWords];
  WideWord list_window[kWindowWords];
  Slot slots[codec::kSlots];
};

/// Bytes that a warp takes in order, through a window in shared memory, since each row must wait for its own.
/// Past the end it gives arbitrary bytes.
class ByteQueue {
 public:
  WELTER_HOST_DEVICE ByteQueue(const std::uint8_t* bytes, std::uint32_t size, WideWord* window)
      : window_(window),
        position_(reinterpret_cast<std::uintptr_t>(bytes) % sizeof(WideWord)),
        end_(position_ + size),
        words_(reinterpret_cast<const WideWord*>(bytes - position_)) {
    slide();
  }

  /// Refills the window, if need be, so that it has a byte for every lane.
  WELTER_HOST_DEVICE void prepare_row() {
    if (position_ + codec::kLanes > window_start_ + kWindowWords * sizeof(WideWord)) slide();
  }
  [[nodiscard]] WELTER_HOST_DEVICE std::uint32_t peek(std::uint32_t ahead) const {
    return reinterpret_cast<const std::uint8_t*>(window_)[position_ - window_start_ + ahead];
  }
  WELTER_HOST_DEVICE void skip(std::uint32_t count) { position_ += count; }
  [[nodiscard]] WELTER_HOST_DEVICE bool is_at_end() const { return position_ == end_; }

 private:
  WELTER_HOST_DEVICE void slide() {
    const std::uint32_t first_word = position_ / sizeof(WideWord);
    window_start_ = first_word * sizeof(WideWord);
    meet();
    for_lanes([&](int thread) {
      WideWord words[kWindowWords / kThreads];
      WELTER_UNROLL
      for (std::uint32_t i = 0; i < kWindowWords / kThreads; ++i) {
        const std::uint32_t word = first_word + i * kThreads + thread;
        words[i] = word * sizeof(WideWord) < end_ ? words_[word] : WideWord{};
      }
      WELTER_UNROLL
      for (std::uint32_t i = 0; i < kWindowWords / kThreads; ++i) window_[i * kThreads + thread] = words[i];
    });
    meet();
  }

  WideWord* window_;
  std::uint32_t position_;
  std::uint32_t end_;
  const WideWord* words_;
  std::uint32_t window_start_ = 0;
};

WELTER_HOST_DEVICE void put_value(const StoredChunk& chunk, std::uint32_t index, const std::uint8_t* value) {
  const std::uint32_t bytes = chunk.map.cut.value_bytes;
  for (std::uint32_t byte = 0; byte < bytes; ++byte) chunk.out[index * bytes + byte] = value[byte];
}

class PlaneDecoder {
 public:
  WELTER_HOST_DEVICE PlaneDecoder(const StoredChunk& chunk, int plane, WarpMemory& memory)
      : chunk_(chunk),
        plane_(chunk.map.planes[plane]),
        memory_(memory),
        is_symbols_(plane == 0),
        symbols_(chunk.scratch + scratch_offset(chunk.map, plane)),
        after_states_(chunk.stored + plane_.offset + codec::kStateBytes * codec::kLanes),
        refills_(after_states_, plane_.refills, memory.refill_window) {
    WELTER_UNROLL
    for (int part = 0; part < kParts; ++part) {
      for_lanes([&](int thread) {
        const std::uint8_t* state = chunk.stored + plane_.offset + part * kThreads + thread;
        states_[part][thread] = state[0] | state[codec::kLanes] << 8 | state[2 * codec::kLanes] << 16;
      });
    }
  }

  /// Writes the plane's symbols to scratch, and escaped values to the output. Returns whether the stream was sound.
  WELTER_HOST_DEVICE bool decode() {
    const std::uint8_t* list = after_states_ + plane_.refills;
    bool is_sound = true;
    for (std::uint32_t level = plane_.level_count; level-- > 0;) {
      std::uint8_t* symbols =
          level == 0 ? symbols_ : symbols_ + chunk_.map.coded_values + level % 2 * list_room(plane_);
      const std::uint32_t count = level == 0 ? chunk_.map.coded_values : plane_.levels[level - 1].list_size;
      is_sound &= decode_level(plane_.levels[level], level == 0 ? chunk_.classes : nullptr, list, count, symbols,
                               is_symbols_ && level == 0);
      list = symbols;
    }
    WELTER_UNROLL
    for (int part = 0; part < kParts; ++part) {
      is_sound &= lanes_where([&](int thread) { return states_[part][thread] != codec::kLowestState; }) == 0;
    }
    return is_sound && refills_.is_at_end() && (!is_symbols_ || escapes_ == chunk_.map.escapes);
  }

 private:
  WELTER_HOST_DEVICE void spread(const codec::Level& level) {
    meet();
    for_lanes([&](int entry) {
      std::uint8_t first_slot = 0;
      for (int before = 0; before < entry; ++before) first_slot += level.frequencies[before];
      const Slot slot = {level.symbols[entry], level.frequencies[entry], first_slot, entry == 0};
      for (int rank = 0; rank < slot.frequency; ++rank) memory_.slots[first_slot + rank] = slot;
    });
    meet();
  }

  WELTER_HOST_DEVICE bool decode_level(const codec::Level& level, const codec::Classes* classes,
                                       const std::uint8_t* list_bytes, std::uint32_t count, std::uint8_t* symbols,
                                       bool finds_escapes) {
    spread(level);
    ByteQueue list(list_bytes, level.list_size, memory_.list_window);
    const std::uint32_t rows_end = count / codec::kLanes * codec::kLanes;
    std::uint32_t table = 0;
    std::uint32_t table_end = classes == nullptr ? count : classes->firsts[1];
    for (std::uint32_t first = 0; first < rows_end; first += codec::kLanes) {
      while (first + codec::kLanes > table_end) {
        spread(classes->tables[++table]);
        table_end = classes->firsts[table + 1];
      }
      refills_.prepare_row();
      list.prepare_row();
      // The four parts are taken a step at a time, and stored last, so that their waits for shared memory overlap.
      PerLane<Slot> slots[kParts];
      WELTER_UNROLL
      for (int part = 0; part < kParts; ++part) pop(states_[part], slots[part]);
      WELTER_UNROLL
      for (int part = 0; part < kParts; ++part) refill(states_[part]);
      WELTER_UNROLL
      for (int part = 0; part < kParts; ++part) take_deferred(slots[part], list);
      std::uint32_t has_escape = 0;
      WELTER_UNROLL
      for (int part = 0; part < kParts; ++part) {
        for_lanes([&](int thread) { symbols[first + part * kThreads + thread] = slots[part][thread].symbol; });
        has_escape |= lanes_where([&](int thread) { return slots[part][thread].symbol == codec::kEscapeSymbol; });
      }
      if (!finds_escapes || has_escape == 0) continue;
      WELTER_UNROLL
      for (int part = 0; part < kParts; ++part) place_escapes(slots[part], first + part * kThreads);
    }
    list.prepare_row();
    for_lanes([&](int thread) {
      for (std::uint32_t odd = thread; rows_end + odd < count; odd += kThreads)
        symbols[rows_end + odd] = list.peek(odd);
    });
    list.skip(count - rows_end);
    return list.is_at_end();
  }

  WELTER_HOST_DEVICE void pop(PerLane<std::uint32_t>& states, PerLane<Slot>& slots) {
    for_lanes([&](int thread) {
      const Slot slot = slots[thread] = memory_.slots[states[thread] % codec::kSlots];
      states[thread] = codec::pop_entry(states[thread], slot.frequency, slot.first_slot);
    });
  }

  WELTER_HOST_DEVICE void refill(PerLane<std::uint32_t>& states) {
    const std::uint32_t low = lanes_where([&](int thread) { return states[thread] < codec::kLowestState; });
    for_lanes([&](int thread) {
      const std::uint32_t refilled = states[thread] << 8 | refills_.peek(lanes_before(low, thread));
      if (states[thread] < codec::kLowestState) states[thread] = refilled;
    });
    refills_.skip(count_ones(low));
  }

  WELTER_HOST_DEVICE static void take_deferred(PerLane<Slot>& slots, ByteQueue& list) {
    const std::uint32_t deferred = lanes_where([&](int thread) { return slots[thread].defers != 0; });
    for_lanes([&](int thread) {
      const std::uint32_t listed = list.peek(lanes_before(deferred, thread));
      if (slots[thread].defers != 0) slots[thread].symbol = listed;
    });
    list.skip(count_ones(deferred));
  }

  WELTER_HOST_DEVICE void place_escapes(PerLane<Slot>& slots, std::uint32_t first) {
    const std::uint32_t escaped = lanes_where([&](int thread) { return slots[thread].symbol == codec::kEscapeSymbol; });
    for_lanes([&](int thread) {
      const std::uint32_t rank = escapes_ + lanes_before(escaped, thread);
      if (slots[thread].symbol != codec::kEscapeSymbol || rank >= chunk_.map.escapes) return;
      put_value(chunk_, first + thread, chunk_.stored + chunk_.map.escapes_offset + rank * chunk_.map.cut.value_bytes);
    });
    escapes_ += count_ones(escaped);
  }

  const StoredChunk& chunk_;
  const codec::PlaneMap& plane_;
  WarpMemory& memory_;
  bool is_symbols_;
  std::uint8_t* symbols_;
  const std::uint8_t* after_states_;
  ByteQueue refills_;
  PerLane<std::uint32_t> states_[kParts];
  std::uint32_t escapes_ = 0;
};

static_assert(codec::kLevelEntries == kThreads, "each thread spreads one entry");

/// After every plane is decoded: writes one column of a group, except for its escapes.
WELTER_HOST_DEVICE void join_column(const StoredChunk& chunk, std::uint32_t group, std::uint32_t column) {
  const codec::FloatChunkMap& map = chunk.map;
  const codec::Cut cut = map.cut;
  const std::uint32_t first = group * codec::kGroupValues + column;
  std::uint32_t symbols[codec::kGroupRows];
  std::uint32_t tails[codec::kGroupRows] = {};
  WELTER_UNROLL
  for (int row = 0; row < codec::kGroupRows; ++row) symbols[row] = chunk.scratch[first + row * codec::kGroupColumns];
  for (int plane = 0; plane < cut.tail_planes(); ++plane) {
    // Decoded symbols have the same layout as packed fields of eight bits.
    const bool is_coded = map.planes[1 + plane].level_count > 0;
    const std::uint8_t* fields =
        is_coded ? chunk.scratch + scratch_offset(map, 1 + plane) : chunk.stored + map.planes[1 + plane].offset;
    const std::uint32_t bits = is_coded ? 8 : cut.plane_bits(plane);
    WELTER_UNROLL
    for (int row = 0; row < codec::kGroupRows; ++row) {
      tails[row] |= codec::packed_field(fields, bits, first + row * codec::kGroupColumns) << 8 * plane;
    }
  }
  std::uint8_t* out = chunk.out;
  WELTER_UNROLL
  for (int row = 0; row < codec::kGroupRows; ++row) {
    if (symbols[row] == codec::kEscapeSymbol) continue;
    const std::uint32_t value = codec::join_value(cut, symbols[row], tails[row]);
    const std::uint32_t index = first + row * codec::kGroupColumns;
    if (cut.value_bytes == 1) out[index] = value;
    if (cut.value_bytes == 2) reinterpret_cast<std::uint16_t*>(out)[index] = value;
    if (cut.value_bytes == 4) reinterpret_cast<std::uint32_t*>(out)[index] = value;
  }
}

/// Does one thread's part, out of `threads`, of all the work that follows the decoding of the streams.
WELTER_HOST_DEVICE void join_values(const StoredChunk& chunk, std::uint32_t thread, std::uint32_t threads) {
  const codec::FloatChunkMap& map = chunk.map;
  for (std::uint32_t column = thread; column < map.coded_values / codec::kGroupRows; column += threads) {
    join_column(chunk, column / codec::kGroupColumns, column % codec::kGroupColumns);
  }
  for (std::uint32_t byte = thread; byte < map.rest_bytes; byte += threads) {
    chunk.out[map.coded_values * map.cut.value_bytes + byte] = chunk.stored[map.rest_offset + byte];
  }
}

}  // namespace stored
}  // namespace welter::cuda
