#include "storage/codec/rans.hpp"

#include <algorithm>

namespace welter::codec {
namespace {

/// The state in which encoding starts, and so the one in which decoding must end.
constexpr States kLowestStates = [] {
  States states = {};
  std::ranges::fill(states.bytes[kStateBytes - 1], 1);
  return states;
}();

void write_table(const Level& level, ByteWriter& out) {
  const auto entries = kLevelEntries - std::ranges::count(level.frequencies, 0);
  out.write<std::uint8_t>(entries - 1);
  for (int entry = 1; entry < entries; ++entry) {
    out.write<std::uint8_t>(level.symbols[entry]);
    out.write<std::uint8_t>(level.frequencies[entry]);
  }
}

Level read_table(ByteReader& in) {
  Level level;
  const int symbols = in.read<std::uint8_t>();
  expect(symbols >= 1 && symbols < kLevelEntries, "a level has no symbols, or too many");
  int spare = kSlots;
  for (int entry = 1; entry <= symbols; ++entry) {
    level.symbols[entry] = in.read<std::uint8_t>();
    level.frequencies[entry] = in.read<std::uint8_t>();
    spare -= level.frequencies[entry];
    expect(level.frequencies[entry] > 0 && spare > 0, "a level's frequencies are out of range");
  }
  level.frequencies[0] = spare;
  return level;
}

/// Makes room for `count` bytes that are written backwards, and returns its end.
std::byte* end_of_room(std::vector<std::byte>& buffer, std::size_t count) {
  return std::to_address(scratch_of(buffer, kMarginBytes + count).end());
}

}  // namespace

void write_stream(const Kernels& kernels, std::span<const Stretch> stretches, Bytes symbols, ByteWriter& out) {
  thread_local std::array<std::vector<std::byte>, 2> lists;
  thread_local std::array<std::vector<std::byte>, kMaxLevels> refill_buffers;
  std::array<Level, kMaxLevels> levels;
  std::array<Bytes, kMaxLevels> refills;
  States states = kLowestStates;
  Counts level_counts = stretches[0].counts;
  std::vector<Level> later_tables;
  for (const Stretch& stretch : stretches.subspan(1)) later_tables.push_back(fit_level(stretch.counts));
  int level_count = 0;
  std::size_t refill_count = 0;
  do {
    Level& level = levels[level_count] = fit_level(level_counts);
    const Cursors<std::byte> ends = {end_of_room(refill_buffers[level_count], symbols.size()),
                                     end_of_room(lists[level_count % 2], symbols.size())};
    // Symbols that do not fill a row go to the end of the list.
    const Bytes odd = symbols.last(symbols.size() % kLanes);
    Cursors<std::byte> cursors = {ends.refills, std::copy_backward(odd.begin(), odd.end(), ends.list)};
    std::size_t end = symbols.size() - odd.size();
    for (std::size_t later = level_count == 0 ? later_tables.size() : 0; later-- > 0;) {
      const std::size_t first = stretches[later + 1].first / kLanes * kLanes;
      kernels.rans_encode(spread_level(later_tables[later]), states, symbols.data() + first, end - first, cursors);
      end = first;
    }
    kernels.rans_encode(spread_level(level), states, symbols.data(), end, cursors);
    refills[level_count] = {cursors.refills, ends.refills};
    refill_count += refills[level_count++].size();
    symbols = {cursors.list, ends.list};
    level.list_size = symbols.size();

    level_counts = {};
    for (const std::byte symbol : symbols) ++level_counts[static_cast<std::uint8_t>(symbol)];
  } while (level_count < kMaxLevels && symbols.size() >= kLanes &&
           stream_cost(level_counts, symbols.size(), kMaxLevels - level_count) < 8 * kCostOfBit * symbols.size());

  out.write<std::uint8_t>(level_count);
  for (int level = 0; level < level_count; ++level) {
    out.write<std::uint32_t>(levels[level].list_size);
    write_table(levels[level], out);
  }
  for (const Level& table : later_tables) write_table(table, out);
  out.write<std::uint32_t>(refill_count);
  out.append(std::as_bytes(std::span(&states, 1)));
  for (int level = level_count; level-- > 0;) out.append(refills[level]);
  out.append(symbols);
}

PlaneMap map_stream(ByteReader& in, std::size_t count, Classes* classes) {
  PlaneMap plane;
  plane.level_count = in.read<std::uint8_t>();
  expect(plane.level_count >= 1 && plane.level_count <= kMaxLevels, "a stream has no levels, or too many");
  for (Level& level : std::span(plane.levels).first(plane.level_count)) {
    const auto list_size = in.read<std::uint32_t>();
    expect(list_size <= count && list_size >= count % kLanes, "a level's list has an impossible size");
    level = read_table(in);
    count = level.list_size = list_size;
  }
  for (std::uint32_t index = 0; classes != nullptr && index < classes->count; ++index) {
    classes->tables[index] = index == 0 ? plane.levels[0] : read_table(in);
  }
  plane.refills = in.read<std::uint32_t>();
  plane.offset = in.position();
  const Bytes top_bytes = in.take(sizeof(States)).last(kLanes);
  expect(std::ranges::count(top_bytes, std::byte{0}) == 0, "a stream's state is out of range");
  in.take(plane.refills + count);
  return plane;
}

StreamDecoder::StreamDecoder(const Kernels& kernels, const PlaneMap& plane, Bytes chunk, std::vector<std::byte>& lists)
    : kernels_(kernels) {
  std::memcpy(&states_, chunk.data() + plane.offset, sizeof(States));
  cursors_.refills = chunk.data() + plane.offset + sizeof(States);
  ends_.refills = cursors_.refills + plane.refills;

  // The levels alternate between two buffers for their lists. The first level's list is the longest.
  const std::size_t room = plane.levels[0].list_size + kReachBytes;
  std::byte* first_list = scratch_of(lists, 2 * room).data();
  const auto list_of = [&](std::size_t level) {
    return MutableBytes(first_list + level % 2 * room, plane.levels[level].list_size);
  };
  std::size_t level = plane.level_count - 1;
  std::copy_n(ends_.refills, list_of(level).size(), list_of(level).begin());
  for (;; --level) {
    tables_ = spread_level(plane.levels[level]);
    cursors_.list = list_of(level).data();
    ends_.list = cursors_.list + list_of(level).size();
    if (level == 0) return;
    const MutableBytes symbols = list_of(level - 1);
    const MutableBytes odd = symbols.last(symbols.size() % kLanes);
    decode(symbols.first(symbols.size() - odd.size()));
    expect(ends_.list - cursors_.list == std::ssize(odd), "a level does not use its whole list");
    std::copy(cursors_.list, ends_.list, odd.begin());
  }
}

void StreamDecoder::decode(MutableBytes symbols) {
  for (std::size_t first = 0; first < symbols.size(); first += kBlockSymbols) {
    if (!refills_moved_ && static_cast<std::size_t>(ends_.refills - cursors_.refills) < kReachBytes) {
      ends_.refills = std::copy(cursors_.refills, ends_.refills, last_refills_.data());
      cursors_.refills = last_refills_.data();
      refills_moved_ = true;
    }
    kernels_.rans_decode(tables_, states_, cursors_, std::min(kBlockSymbols, symbols.size() - first), &symbols[first]);
    expect(cursors_.refills <= ends_.refills && cursors_.list <= ends_.list, "a stream ends too soon");
  }
}

void StreamDecoder::decode(const Classes& classes, MutableBytes symbols) {
  for (std::uint32_t index = 0; index < classes.count; ++index) {
    tables_ = spread_level(classes.tables[index]);
    decode(symbols.first(classes.firsts[index + 1] / kLanes * kLanes).subspan(classes.firsts[index] / kLanes * kLanes));
  }
}

void StreamDecoder::finish() const {
  expect(cursors_.refills == ends_.refills && cursors_.list == ends_.list &&
             std::memcmp(&states_, &kLowestStates, sizeof(States)) == 0,
         "a stream does not end where it should");
}

}  // namespace welter::codec
