// The list of layouts.
#pragma once

#include <array>

#include "weights/layout/block.hpp"
#include "weights/layout/code.hpp"
#include "weights/layout/dense.hpp"
#include "weights/layout/huffman.hpp"
#include "weights/layout/palette.hpp"
#include "welter/error.hpp"

namespace welter::layout {

template <LayoutCode... Code>
struct CodeList {
  static constexpr std::array kLayouts = {Code::kLayout...};
};

using Codes = CodeList<DenseCode, PaletteCode, HuffmanCode, BlockCode>;

template <class Visitor, class First, class... Rest>
decltype(auto) with_code(Layout layout, const Visitor& visitor, CodeList<First, Rest...> /*codes*/) {
  if (layout == First::kLayout) return visitor(First{});
  if constexpr (sizeof...(Rest) > 0) {
    return with_code(layout, visitor, CodeList<Rest...>{});
  } else {
    throw Error("the matrix has no valid layout");
  }
}

/// Calls `visitor` with the code of a layout.
template <class Visitor>
decltype(auto) with_code(Layout layout, const Visitor& visitor) {
  return with_code(layout, visitor, Codes{});
}

}  // namespace welter::layout
