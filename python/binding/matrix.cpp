#include "welter/matrix.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/string_view.h>

#include <array>
#include <bit>

#include "binding.hpp"

namespace welter::python {
namespace {

using namespace nb::literals;

// A PyTorch operator takes only plain values, so a matrix's description passes through one as a list of integers.
using InfoWords = std::array<std::int64_t, sizeof(MatrixInfo) / sizeof(std::int64_t)>;

void bind_info(nb::module_& module) {
  nb::class_<MatrixInfo>(module, "MatrixInfo")
      .def(
          "__init__",
          [](MatrixInfo* self, const InfoWords& words) { new (self) MatrixInfo(std::bit_cast<MatrixInfo>(words)); },
          "words"_a)
      .def_prop_ro("words", [](const MatrixInfo& info) { return std::bit_cast<InfoWords>(info); })
      .def_prop_ro("layout", [](const MatrixInfo& info) { return layout_name(info.layout); })
      .def_ro("out_features", &MatrixInfo::out_features)
      .def_ro("in_features", &MatrixInfo::in_features)
      .def_ro("packed_bytes", &MatrixInfo::packed_bytes);

  nb::class_<PackedView>(module, "PackedView")
      .def(
          "__init__",
          [](PackedView* self, const MatrixInfo& info, Address data) {
            new (self) PackedView{info, pointer_at<const std::byte>(data)};
          },
          "info"_a, "data"_a);
}

MatrixInfo encode_at(Address weights, std::int64_t out_features, std::int64_t in_features, std::string_view layout,
                     const std::function<Address(std::size_t)>& allocate, const Queue& queue) {
  const DenseView dense{pointer_at<const Bf16>(weights), out_features, in_features};
  const Allocator allocator = [&](std::size_t bytes) { return pointer_at<std::byte>(allocate(bytes)); };
  return encode(dense, parse_layout(layout), LayoutPolicy::forced, allocator, queue).info;
}

}  // namespace

void bind_matrices(nb::module_& module) {
  bind_info(module);
  module.def("encode", &encode_at, "weights"_a, "out_features"_a, "in_features"_a, "layout"_a, "allocate"_a, "queue"_a,
             WithoutGil());
  module.def(
      "measure",
      [](Address weights, std::int64_t out_features, std::int64_t in_features, std::string_view layout,
         const Queue& queue) {
        return measure({pointer_at<const Bf16>(weights), out_features, in_features}, parse_layout(layout), queue);
      },
      "weights"_a, "out_features"_a, "in_features"_a, "layout"_a, "queue"_a, WithoutGil());
  module.def(
      "decode",
      [](const PackedView& matrix, Address weights, const Queue& queue) {
        decode(matrix, pointer_at<Bf16>(weights), queue);
      },
      "matrix"_a, "weights"_a, "queue"_a, WithoutGil());
  module.def(
      "gather_rows",
      [](const PackedView& matrix, Address rows, std::size_t row_count, Address out, const Queue& queue) {
        gather_rows(matrix, span_at<const std::int64_t>(rows, row_count), pointer_at<Bf16>(out), queue);
      },
      "matrix"_a, "rows"_a, "row_count"_a, "out"_a, "queue"_a, WithoutGil());
}

}  // namespace welter::python
