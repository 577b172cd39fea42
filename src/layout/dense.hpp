// The `dense` layout: high bytes as they are. It is also the uncompressed control of every benchmark.
#pragma once

#include "layout/geometry.hpp"
#include "welter/matrix.hpp"

namespace welter::layout {

struct DenseCode {
  static constexpr Layout kLayout = Layout::dense;
  static constexpr bool kRanked = false;
  static constexpr bool kHasTails = false;
  static constexpr bool kHasTable = false;
  using CodePlane = Plane<kStepQuads>;

  [[nodiscard]] WELTER_HOST_DEVICE static StepWeights decode(const TileBytes& tile, int step, int thread) {
    return {LowPlane::read(tile.low, step, thread), CodePlane::read(tile.codes, step, thread)};
  }
};

}  // namespace welter::layout
