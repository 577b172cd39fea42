#include "welter/product.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.hpp"

namespace welter::python {
namespace {

using namespace nb::literals;

void bind_schedules(nb::module_& module) {
  nb::enum_<Pipeline>(module, "Pipeline")
      .value("direct", Pipeline::direct)
      .value("full_decode", Pipeline::full_decode)
      .value("exponent_decode", Pipeline::exponent_decode)
      .value("palette_transcode", Pipeline::palette_transcode);
  nb::enum_<Kernel>(module, "Kernel").value("wgmma", Kernel::wgmma).value("mma", Kernel::mma);

  nb::class_<Schedule>(module, "Schedule")
      .def(nb::init<>())
      .def_rw("pipeline", &Schedule::pipeline)
      .def_rw("kernel", &Schedule::kernel)
      .def_rw("tile_tokens", &Schedule::tile_tokens)
      .def_rw("tile_rows", &Schedule::tile_rows)
      .def_rw("split", &Schedule::split)
      .def_rw("stages", &Schedule::stages)
      .def_rw("activation_stages", &Schedule::activation_stages)
      .def_rw("multicast", &Schedule::multicast)
      .def_rw("blocks", &Schedule::blocks)
      .def_rw("pdl", &Schedule::pdl);

  module.def(
      "describe", [](const Schedule& schedule, const MatrixInfo& matrix) { return describe(schedule, matrix.layout); },
      "schedule"_a, "matrix"_a);
  module.def(
      "default_schedule",
      [](const MatrixInfo& matrix, std::int64_t tokens, int cuda_index) {
        return default_schedule(matrix, tokens, Device{cuda_index});
      },
      "matrix"_a, "tokens"_a, "cuda_index"_a);
  module.def(
      "candidate_schedules",
      [](const MatrixInfo& matrix, std::int64_t tokens, int cuda_index) {
        return candidate_schedules(matrix, tokens, Device{cuda_index});
      },
      "matrix"_a, "tokens"_a, "cuda_index"_a);
}

void construct_product(Product* self, Address x, Address y, std::int64_t tokens, Address bias, std::int64_t x_stride,
                       bool swiglu) {
  new (self) Product{.x = pointer_at<const Bf16>(x),
                     .y = pointer_at<Bf16>(y),
                     .tokens = tokens,
                     .bias = pointer_at<const Bf16>(bias),
                     .x_stride = x_stride,
                     .epilogue = swiglu ? Epilogue::swiglu : Epilogue::none};
}

}  // namespace

void bind_products(nb::module_& module) {
  bind_schedules(module);
  nb::class_<Product>(module, "Product")
      .def("__init__", &construct_product, "x"_a, "y"_a, "tokens"_a, "bias"_a, "x_stride"_a, "swiglu"_a);
  module.def(
      "workspace_bytes",
      [](const MatrixInfo& matrix, const Product& product, const Schedule& schedule, const Queue& queue) {
        return workspace_bytes(matrix, product, schedule, queue.device);
      },
      "matrix"_a, "product"_a, "schedule"_a, "queue"_a);
  module.def(
      "multiply",
      [](const PackedView& matrix, const Product& product, const Schedule& schedule, Address workspace,
         std::size_t bytes,
         const Queue& queue) { multiply(matrix, product, schedule, span_at(workspace, bytes), queue); },
      "matrix"_a, "product"_a, "schedule"_a, "workspace"_a, "workspace_bytes"_a, "queue"_a, WithoutGil());
  module.def(
      "multiply_prepared",
      [](const PackedView& matrix, Address scratch, std::size_t scratch_size, const Product& product,
         const Schedule& schedule, Address workspace, std::size_t bytes, const Queue& queue) {
        multiply_prepared(matrix, span_at(scratch, scratch_size), product, schedule, span_at(workspace, bytes), queue);
      },
      "matrix"_a, "scratch"_a, "scratch_bytes"_a, "product"_a, "schedule"_a, "workspace"_a, "workspace_bytes"_a,
      "queue"_a, WithoutGil());
  module.def(
      "multiply_grouped",
      [](const PackedView& experts, Address token_ends, std::size_t expert_count, const Product& product,
         const Queue& queue) {
        multiply_grouped(experts, span_at<const std::int32_t>(token_ends, expert_count), product, queue);
      },
      "experts"_a, "token_ends"_a, "expert_count"_a, "product"_a, "queue"_a, WithoutGil());
}

}  // namespace welter::python
