// What a layout must provide. Its *code* is a type that says how it keeps its weights' high bytes. The encoder, the
// decoder and every kernel are written against these concepts, and name a code only to give it a faster path.
#pragma once

#include <concepts>
#include <span>
#include <string_view>

#include "weights/layout/strip_source.hpp"
#include "weights/layout/tail.hpp"

namespace welter::layout {

/// A code that stores each weight's rank in its row's palette. Common code handles its palettes, patches and verbatim
/// strips.
template <class Code>
concept RankedCode = Code::kRanked && Code::kHasTails && Code::kWords <= kStepQuads / 2 &&
                     requires(const typename Code::Reader reader, PerLane<typename Code::Writer> writers,
                              const typename Code::Pool pool, TileBytes tile, RankedQuads quads,
                              const Codeword* codebook, std::byte* tail, int number) {
  // The size of its fixed part of a tail, which follows the directory.
  { +Code::kTailHeaderBytes } -> std::same_as<int>;
  // A lane's decoder and encoder for one tile. Making a reader only starts loads, so that a kernel can do it early.
  requires std::constructible_from<typename Code::Reader, TileBytes, int>;
  { reader.read(tail, StripEntry{}, number, DecodeTable{}) } -> std::same_as<PerStep<RankedQuads>>;
  { writers[number].write(number, quads, codebook) } -> std::same_as<Words<Code::kWords>>;
  // How a strip's writers store what the code plane has no room for.
  requires std::constructible_from < typename Code::Pool, PerLane<typename Code::Writer>
  & > ;
  { +pool.floor } -> std::same_as<int>;
  { pool.words() } -> std::same_as<int>;
  pool.write(writers, tail, number, number);
};

/// A code that decodes a thread's step and encodes a warp's strip all by itself.
template <class Code>
concept DirectCode = !Code::kRanked && !Code::kHasTable &&
                     requires(TileBytes tile, int step, int thread, const StripSource<Code> strip) {
  { Code::decode(tile, step, thread) } -> std::same_as<StepWeights>;
  Code::write_strip(strip);
};

/// A direct code with tails finds them through a header of fixed size, which kernels load with each tile's planes.
template <class Code>
concept HasTileHeaders = DirectCode<Code> && Code::kHasTails &&
    requires(Geometry geometry, int tile, const std::byte* header, const StripSource<Code> strip,
             std::span<typename Code::TileHeader> headers, MatrixInfo info) {
  // Bulk copies load the header into the place where a ranked code has its palettes.
  requires sizeof(typename Code::TileHeader) % kTailUnitBytes == 0;
  requires sizeof(typename Code::TileHeader) <= kTileRows * sizeof(RowPalette);
  // The size of all headers, and the position of a tile's among them. The headers of a column of tiles are adjacent.
  { Code::TileHeader::section_bytes(geometry) } -> std::same_as<std::int64_t>;
  { Code::TileHeader::position(geometry, tile, tile) } -> std::same_as<std::int64_t>;
  // Where the tail of a column tile starts and ends, in units of kTailUnitBytes.
  { Code::tail_range(header, tile) } -> std::same_as<Words<2>>;
  // Encoding starts with these two. The first writes a strip's part of its header. The second, on the host, completes
  // the headers, adds the tails to `info`'s counts, and returns their bytes.
  Code::measure_strip(strip);
  { Code::place_tails(headers, geometry, info) } -> std::same_as<std::int64_t>;
};

template <class Code>
concept LayoutCode = requires {
  { Code::kLayout } -> std::convertible_to<Layout>;
  { Code::kName } -> std::convertible_to<std::string_view>;
  // Whether its tiles have a part whose size depends on the weights, and whether it needs a code table.
  { Code::kHasTails } -> std::convertible_to<bool>;
  { Code::kHasTable } -> std::convertible_to<bool>;
  // The words that each thread has in each step.
  requires std::same_as<typename Code::CodePlane, Plane<Code::kWords>>;
}
&&(RankedCode<Code> || HasTileHeaders<Code> || (DirectCode<Code> && !Code::kHasTails));

}  // namespace welter::layout
