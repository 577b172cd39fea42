#include "welter/matrix.hpp"

#include <fmt/ranges.h>

#include <vector>

#include "weights/matrix/backend.hpp"
#include "weights/matrix/decode.hpp"

namespace welter {

std::span<const Layout> all_layouts() { return layout::Codes::kLayouts; }

std::string_view layout_name(Layout layout) {
  return layout::with_code(layout, []<class Code>(Code) { return Code::kName; });
}

Layout parse_layout(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Layout layout : all_layouts()) {
    if (names.emplace_back(layout_name(layout)) == name) return layout;
  }
  throw Error(fmt::format("unknown layout {:?}; the layouts are {}", name, fmt::join(names, ", ")));
}

void decode(const PackedView& matrix, Bf16* weights, const Queue& queue, int multiprocessors) {
  backend_for(queue.device).decode(layout::sections_of(matrix), weights, queue, multiprocessors);
}

void gather_rows(const PackedView& matrix, std::span<const std::int64_t> rows, Bf16* out, const Queue& queue) {
  if (!rows.empty()) backend_for(queue.device).gather_rows(layout::sections_of(matrix), rows, out, queue);
}

PackedMatrix::PackedMatrix(const DenseView& weights, Layout layout, LayoutPolicy policy, const Queue& queue) {
  const auto allocate = [&](std::size_t bytes) {
    memory_ = Buffer(bytes, queue.device);
    return memory_.data();
  };
  info_ = encode(weights, layout, policy, allocate, queue).info;
}

}  // namespace welter
