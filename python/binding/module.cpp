#include <nanobind/stl/string.h>

#include <cstring>

#include "binding.hpp"
#include "welter/device.hpp"
#include "welter/error.hpp"

namespace welter::python {
namespace {

using namespace nb::literals;

// Messages quote file names, which need not be valid UTF-8.
void translate_error(const std::exception_ptr& thrown, void* error_type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const auto length = static_cast<Py_ssize_t>(std::strlen(error.what()));
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(error.what(), length, "backslashreplace"));
    PyErr_SetObject(static_cast<PyObject*>(error_type), message.ptr());
  }
}

void bind_errors(nb::module_& module) {
  module.attr("Error") = nb::steal(PyErr_NewExceptionWithDoc(
      "welter.Error", "What Welter raises. The message names the cause.", PyExc_RuntimeError, nullptr));
  nb::register_exception_translator(translate_error, nb::object(module.attr("Error")).ptr());
}

/// Takes a size and a GPU's index, and returns an address and the object that owns it. Never released.
nb::handle lender;

std::shared_ptr<std::byte> borrow(std::size_t bytes, Device device) {
  const nb::gil_scoped_acquire gil;
  nb::object loan = lender(bytes, device.cuda_index);
  auto* memory = pointer_at<std::byte>(nb::cast<Address>(loan[0]));
  return {memory, [owner = loan.release()](std::byte* /*memory*/) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire again;
            owner.dec_ref();
          }};
}

void bind_devices(nb::module_& module) {
  module.def(
      "set_lender", [](nb::callable lend) { lender = lend.release(); }, "lend"_a);
  nb::class_<Queue>(module, "Queue")
      .def(
          "__init__",
          [](Queue* self, int cuda_index, Address stream, int threads) {
            new (self) Queue{Device{cuda_index}, pointer_at<void>(stream), threads, lender ? borrow : nullptr};
          },
          "cuda_index"_a, "stream"_a, "threads"_a);
  module.def("built_with_cuda", &built_with_cuda);
  module.def(
      "gpu_name", [](int cuda_index) { return gpu_properties(Device{cuda_index}).name; }, "cuda_index"_a);
  module.def(
      "gpu_capability", [](int cuda_index) { return gpu_properties(Device{cuda_index}).compute_capability; },
      "cuda_index"_a);
}

}  // namespace
}  // namespace welter::python

NB_MODULE(_core, module) {  // NOLINT: the macro's own code.
  // Python keeps caches of this module's objects alive until the process ends.
  nanobind::set_leak_warnings(false);
  module.attr("__version__") = WELTER_VERSION;
  welter::python::bind_errors(module);
  welter::python::bind_devices(module);
  welter::python::bind_bundles(module);
  welter::python::bind_matrices(module);
  welter::python::bind_products(module);
  welter::python::bind_plans(module);
  welter::python::bind_linear(module);
  welter::python::bind_streaming(module);
  welter::python::bind_routing(module);
  welter::python::bind_norm(module);
  welter::python::bind_kv_cache(module);
}
