#include "storage/codec/float_codec.hpp"

#include <algorithm>
#include <optional>

#include "storage/codec/float_plan.hpp"
#include "storage/codec/rans.hpp"

namespace welter::codec {
namespace {

constexpr int kMaxPlanes = 1 + kMaxTailPlanes;

template <class Visit>
void for_each_escape(Bytes symbols, Visit visit) {
  const std::string_view text = text_of(symbols);
  for (std::size_t at = text.find(char{kEscapeSymbol}); at != text.npos; at = text.find(char{kEscapeSymbol}, at + 1)) {
    visit(at);
  }
}

Cut read_cut(ByteReader& in) {
  Cut cut;
  cut.value_bytes = in.read<std::uint8_t>();
  cut.zero_bits = in.read<std::uint8_t>();
  cut.tail_bits = in.read<std::uint8_t>();
  cut.first_head = in.read<std::uint32_t>();
  expect(cut.value_bytes == 1 || cut.value_bytes == 2 || cut.value_bytes == 4, "a chunk's value size is unknown");
  expect(cut.tail_bits >= 1 && cut.tail_bits <= 8 * kMaxTailPlanes && cut.head_shift() < cut.sign_shift(),
         "a chunk's fields do not fit its values");
  return cut;
}

}  // namespace

void encode_floats(const Kernels& kernels, Bytes original, std::uint32_t value_bytes, std::vector<std::byte>& chunk) {
  const std::size_t count = original.size() / value_bytes / kGroupValues * kGroupValues;
  const FloatPlan plan = plan_floats(original.first(count * value_bytes), value_bytes);
  const Cut& cut = plan.cut;

  thread_local std::array<std::vector<std::byte>, kMaxPlanes> buffers;
  std::array<std::byte*, kMaxPlanes> planes = {};
  for (int plane = 0; plane <= cut.tail_planes(); ++plane) planes[plane] = scratch_of(buffers[plane], count).data();
  kernels.split(cut, original.data(), count, planes.data());

  chunk.clear();
  ByteWriter out(chunk);
  out.write<std::uint8_t>(cut.value_bytes);
  out.write<std::uint8_t>(cut.zero_bits);
  out.write<std::uint8_t>(cut.tail_bits);
  out.write<std::uint32_t>(cut.first_head);
  std::array<std::optional<Counts>, kMaxTailPlanes> samples;
  std::uint8_t coded_planes = 0;
  for (int plane = 0; plane < cut.tail_planes(); ++plane) {
    samples[plane] = plan_tail_plane({planes[1 + plane], count}, cut.plane_bits(plane));
    if (samples[plane]) coded_planes |= 1U << plane;
  }
  out.write<std::uint8_t>(coded_planes);

  const Bytes symbols(planes[0], count);
  write_stream(kernels, std::array{Stretch{plan.counts}}, symbols, out);
  for (int plane = 0; plane < cut.tail_planes(); ++plane) {
    const int bits = cut.plane_bits(plane);
    if (const auto& counts = samples[plane]) {
      write_stream(kernels, std::array{Stretch{*counts}}, {planes[1 + plane], count}, out);
    } else if (bits == 8) {
      out.append({planes[1 + plane], count});
    } else {
      kernels.pack_fields(bits, planes[1 + plane], count, out.extend(count / 8 * bits));
    }
  }
  out.append(original.subspan(count * value_bytes));
  for_each_escape(symbols, [&](std::size_t at) { out.append(original.subspan(at * value_bytes, value_bytes)); });
}

FloatChunkMap map_floats(Bytes chunk, std::size_t original_bytes) {
  ByteReader in(chunk);
  FloatChunkMap map;
  map.cut = read_cut(in);
  const Cut& cut = map.cut;
  const auto coded_planes = in.read<std::uint8_t>();
  expect(coded_planes >> cut.tail_planes() == 0, "a chunk names a plane that it lacks");
  map.coded_values = original_bytes / cut.value_bytes / kGroupValues * kGroupValues;

  map.planes[0] = map_stream(in, map.coded_values);
  for (int plane = 0; plane < cut.tail_planes(); ++plane) {
    PlaneMap& found = map.planes[1 + plane];
    if ((coded_planes >> plane & 1) != 0) {
      found = map_stream(in, map.coded_values);
    } else {
      found.offset = in.position();
      in.take(std::size_t{map.coded_values} / 8 * cut.plane_bits(plane));
    }
  }
  map.rest_offset = in.position();
  map.rest_bytes = in.take(original_bytes - std::size_t{map.coded_values} * cut.value_bytes).size();
  map.escapes_offset = in.position();
  map.escapes = in.remaining() / cut.value_bytes;
  expect(in.remaining() % cut.value_bytes == 0, "a chunk ends inside a value");
  return map;
}

void decode_floats(const Kernels& kernels, Bytes chunk, MutableBytes original) {
  const FloatChunkMap map = map_floats(chunk, original.size());
  const Cut& cut = map.cut;
  thread_local std::array<std::vector<std::byte>, kMaxPlanes> lists;
  std::array<std::optional<StreamDecoder>, kMaxPlanes> streams;
  for (int plane = 0; plane <= cut.tail_planes(); ++plane) {
    if (map.planes[plane].level_count > 0) streams[plane].emplace(kernels, map.planes[plane], chunk, lists[plane]);
  }
  ByteReader escapes(chunk.subspan(map.escapes_offset));

  alignas(64) std::array<std::array<std::byte, kBlockSymbols>, kMaxPlanes> blocks;
  for (std::size_t first = 0; first < map.coded_values; first += kBlockSymbols) {
    const std::size_t count = std::min(kBlockSymbols, map.coded_values - first);
    std::array<const std::byte*, kMaxPlanes> planes = {};
    for (int plane = 0; plane <= cut.tail_planes(); ++plane) {
      planes[plane] = blocks[plane].data();
      if (auto& stream = streams[plane]) {
        stream->decode(std::span(blocks[plane]).first(count));
        continue;
      }
      const int bits = cut.plane_bits(plane - 1);
      const std::byte* packed = chunk.data() + map.planes[plane].offset + first / 8 * bits;
      if (bits == 8) {
        planes[plane] = packed;
      } else {
        kernels.unpack_fields(bits, packed, count, blocks[plane].data());
      }
    }
    std::byte* values = original.data() + first * cut.value_bytes;
    kernels.join(cut, planes.data(), count, values);
    for_each_escape({planes[0], count}, [&](std::size_t at) {
      std::ranges::copy(escapes.take(cut.value_bytes), values + at * cut.value_bytes);
    });
  }

  for (const auto& stream : streams) {
    if (stream) stream->finish();
  }
  expect(escapes.remaining() == 0, "a chunk has more escaped values than escapes");
  std::ranges::copy(chunk.subspan(map.rest_offset, map.rest_bytes), original.last(map.rest_bytes).begin());
}

}  // namespace welter::codec
