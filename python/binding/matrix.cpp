#include "welter/matrix.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/string_view.h>

#include "binding.hpp"

namespace welter::python {
namespace {

using namespace nb::literals;

MatrixInfo encode_at(Address weights, std::int64_t out_features, std::int64_t in_features, std::string_view layout,
                     const std::function<Address(std::size_t)>& allocate, const Queue& queue) {
  const DenseView dense{pointer_at<const Bf16>(weights), out_features, in_features};
  const Allocator allocator = [&](std::size_t bytes) { return pointer_at<std::byte>(allocate(bytes)); };
  return encode(dense, parse_layout(layout), LayoutPolicy::forced, allocator, queue).info;
}

}  // namespace

void bind_matrices(nb::module_& module) {
  nb::list layouts;
  for (const Layout layout : all_layouts()) layouts.append(layout_name(layout));
  module.attr("LAYOUTS") = layouts;
  nb::class_<MatrixInfo>(module, "MatrixInfo")
      .def_prop_ro("layout", [](const MatrixInfo& info) { return layout_name(info.layout); })
      .def_ro("out_features", &MatrixInfo::out_features)
      .def_ro("in_features", &MatrixInfo::in_features)
      .def_ro("packed_bytes", &MatrixInfo::packed_bytes)
      .def_ro("max_tile_bytes", &MatrixInfo::max_tile_bytes)
      .def_prop_ro("is_worth_packing", &worth_packing);
  module.def("encode", &encode_at, "weights"_a, "out_features"_a, "in_features"_a, "layout"_a, "allocate"_a, "queue"_a,
             WithoutGil());
  module.def(
      "measure",
      [](Address weights, std::int64_t out_features, std::int64_t in_features, std::string_view layout,
         const Queue& queue) {
        return measure({pointer_at<const Bf16>(weights), out_features, in_features}, parse_layout(layout), queue);
      },
      "weights"_a, "out_features"_a, "in_features"_a, "layout"_a, "queue"_a, WithoutGil());
}

}  // namespace welter::python
