// The parts of the extension module. Memory and streams cross as integers, so that no PyTorch header is needed.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace welter::python {

namespace nb = nanobind;

/// What `torch.Tensor.data_ptr` or `torch.cuda.Stream.cuda_stream` returns.
using Address = std::uintptr_t;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
T* pointer_at(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

template <class T = std::byte>
std::span<T> span_at(Address address, std::size_t count) {
  return {pointer_at<T>(address), count};
}

void bind_bundles(nb::module_& module);
void bind_kv_cache(nb::module_& module);
void bind_linear(nb::module_& module);
void bind_matrices(nb::module_& module);
void bind_norm(nb::module_& module);
void bind_plans(nb::module_& module);
void bind_products(nb::module_& module);
void bind_routing(nb::module_& module);
void bind_streaming(nb::module_& module);

}  // namespace welter::python
