// The `dense` layout: high bytes as they are. It is also the uncompressed control of every benchmark.
#pragma once

#include "weights/layout/code.hpp"

namespace welter::layout {

struct DenseCode {
  static constexpr Layout kLayout = Layout::dense;
  static constexpr std::string_view kName = "dense";
  static constexpr bool kRanked = false;
  static constexpr bool kHasTails = false;
  static constexpr bool kHasTable = false;
  static constexpr int kWords = kStepQuads;
  using CodePlane = Plane<kWords>;

  [[nodiscard]] WELTER_HOST_DEVICE static StepWeights decode(const TileBytes& tile, int step, int thread) {
    return {LowPlane::read(tile.low, step, thread), CodePlane::read(tile.codes, step, thread)};
  }

  WELTER_HOST_DEVICE static void write_strip(const StripSource<DenseCode>& source) {
    for_lanes([&](int lane) {
      for (int step = 0; step < source.steps; ++step) {
        const StepWeights weights = source.weights(lane, step, {});
        source.write_planes(lane, step, weights.low, weights.high);
      }
    });
  }
};

}  // namespace welter::layout
