// Merging projections that read the same input into one matrix.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "welter/bundle.hpp"
#include "welter/matrix.hpp"

namespace welter {

#pragma GCC visibility push(default)
/// The names of sibling modules that read the same input, in the models that use these names.
struct MergeGroup {
  std::vector<std::string_view> names;
  bool is_gated = false;  ///< They are a gate and an up projection, whose rows alternate for `Epilogue::swiglu`.
};

const std::vector<MergeGroup>& merge_groups();

/// Where one part lies in a merged matrix: in rows `first`, `first + step` and so on.
struct PartRows {
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t step = 1;

  bool operator==(const PartRows&) const = default;
};

/// Places parts of these heights one below the other or, if `interleaved`, a row of each in turn. Throws if interleaved
/// parts differ in height.
std::vector<PartRows> place_parts(std::span<const std::int64_t> heights, bool interleaved);
#pragma GCC visibility pop

struct DenseMatrix {
  Buffer memory;
  DenseView view;
};

/// Decodes the tensors one below the other or, if `interleaved`, a row of each in turn. Throws unless they are BF16
/// matrices, or stacks of them, that can be merged. Waits for the queue.
DenseMatrix read_merged(const TensorReader& reader, std::span<const std::size_t> parts, bool interleaved,
                        const Queue& queue);

}  // namespace welter
