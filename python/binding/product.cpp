// Schedules, as far as Python looks at them.
#include <nanobind/stl/string.h>

#include "binding.hpp"
#include "weights/schedule/schedule.hpp"

namespace welter::python {

void bind_products(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<Pipeline>(module, "Pipeline")
      .value("direct", Pipeline::direct)
      .value("full_decode", Pipeline::full_decode)
      .value("exponent_decode", Pipeline::exponent_decode)
      .value("palette_transcode", Pipeline::palette_transcode);
  nb::class_<Schedule>(module, "Schedule").def_ro("pipeline", &Schedule::pipeline);
  module.def(
      "describe", [](const Schedule& schedule, const MatrixInfo& matrix) { return describe(schedule, matrix.layout); },
      "schedule"_a, "matrix"_a);
}

}  // namespace welter::python
