// The list of codes. A code says how a layout keeps its weights' high bytes:
//
//   kLayout, CodePlane   its name, and the words that each thread has in each step
//   kHasTails            whether its tiles have a part whose size depends on the weights
//   kHasTable            whether it needs a code table
//   kRanked              whether it codes ranks, and so has row palettes. If not, it has `decode`; if so,
//   kHeaderBytes         its part of the tail after the directory
//   Reader, Writer       a lane's decoder and encoder for one tile
//   Pool                 how a strip's writers store what the code plane has no room for
#pragma once

#include "layout/block.hpp"
#include "layout/dense.hpp"
#include "layout/huffman.hpp"
#include "layout/palette.hpp"
#include "welter/error.hpp"

namespace welter::layout {

/// Calls `visitor` with the code of a layout.
template <class Visitor>
decltype(auto) with_code(Layout layout, Visitor&& visitor) {
  switch (layout) {
    case Layout::dense:
      return visitor(DenseCode{});
    case Layout::palette:
      return visitor(PaletteCode{});
    case Layout::huffman:
      return visitor(HuffmanCode{});
    case Layout::block:
      return visitor(BlockCode{});
  }
  throw Error("the matrix has no valid layout");
}

}  // namespace welter::layout
