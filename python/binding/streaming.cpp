// Values in the `stored` layout, and the streamer that copies weights before their turn.
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding.hpp"
#include "load/budget.hpp"
#include "load/streamer.hpp"
#include "weights/stored/stored_values.hpp"

namespace welter::python {
namespace {

using namespace nb::literals;

/// The weight is destroyed first, and waits for any work that still uses the memory of the owners.
struct OwningWeight {
  nb::object owners;
  StreamedWeight weight;
};

using SizeTuples = std::vector<std::tuple<std::int64_t, std::int64_t, bool, bool, bool>>;

std::vector<MatrixSizes> sizes_of(const SizeTuples& matrices) {
  std::vector<MatrixSizes> sizes;
  for (const auto& [palette, huffman, is_multiplied, is_routed, is_streamed] : matrices) {
    sizes.push_back({palette, huffman, is_multiplied, is_routed, is_streamed});
  }
  return sizes;
}

void bind_stored_values(nb::module_& module) {
  nb::class_<StoredInfo>(module, "StoredInfo")
      .def_prop_ro("layout", [](const StoredInfo& /*info*/) { return "stored"; })
      .def_ro("original_bytes", &StoredInfo::original_bytes)
      .def_ro("packed_bytes", &StoredInfo::packed_bytes)
      .def_prop_ro("is_worth_packing", [](const StoredInfo& info) {
        // The same margin as for a BF16 matrix of this size.
        return worth_packing(
            {.out_features = 1, .in_features = info.original_bytes / 2, .packed_bytes = info.packed_bytes});
      });
  module.def(
      "encode_stored",
      [](Address values, std::size_t bytes, int value_bytes, const std::function<Address(std::size_t)>& allocate,
         const Queue& queue) {
        const auto allocator = [&](std::size_t size) { return pointer_at<std::byte>(allocate(size)); };
        return encode_stored(span_at(values, bytes), value_bytes, allocator, queue).info;
      },
      "values"_a, "size_bytes"_a, "value_bytes"_a, "allocate"_a, "queue"_a, WithoutGil());
  module.def(
      "decode_stored",
      [](const StoredInfo& info, Address packed, Address out, const Queue& queue) {
        decode_stored({info, pointer_at<const std::byte>(packed)}, pointer_at<std::byte>(out), queue);
      },
      "info"_a, "packed"_a, "out"_a, "queue"_a, WithoutGil());
}

}  // namespace

void bind_streaming(nb::module_& module) {
  bind_stored_values(module);
  module.def("host_room_bytes", &host_room_bytes);
  module.def(
      "copying_ring_bytes", [](const SizeTuples& matrices) { return copying_ring_bytes(sizes_of(matrices)); },
      "matrices"_a);
  module.def(
      "choose_streamed",
      [](const SizeTuples& matrices, std::int64_t other_bytes, std::int64_t budget_bytes) {
        const Offloading chosen = choose_streamed(sizes_of(matrices), other_bytes, budget_bytes);
        return std::pair(chosen.is_streamed, chosen.ring_bytes);
      },
      "matrices"_a, "other_bytes"_a, "budget_bytes"_a);
  nb::class_<Streamer>(module, "Streamer")
      .def(
          "__init__",
          [](Streamer* self, Address ring, std::size_t bytes, int cuda_index) {
            new (self) Streamer(span_at(ring, bytes), Device{cuda_index});
          },
          "ring"_a, "ring_bytes"_a, "cuda_index"_a);
  nb::class_<OwningWeight>(module, "StreamedWeight")
      .def(
          "__init__",
          [](OwningWeight* self, const std::shared_ptr<Streamer>& streamer, Address data, std::size_t bytes,
             const Queue& queue, const nb::object& owners) {
            new (self) OwningWeight{owners, {streamer, span_at<const std::byte>(data, bytes), queue}};
          },
          "streamer"_a, "data"_a, "size_bytes"_a, "queue"_a, "owners"_a)
      .def_prop_ro("slot_bytes", [](const OwningWeight& self) { return self.weight.slot_bytes(); })
      .def(
          "take",
          [](const OwningWeight& self, const Queue& queue) {
            return reinterpret_cast<Address>(self.weight.take(queue));
          },
          "queue"_a, WithoutGil())
      .def(
          "release", [](const OwningWeight& self, const Queue& queue) { self.weight.release(queue); }, "queue"_a,
          WithoutGil())
      .def(
          "fill",
          [](const OwningWeight& self, Address slot, const Queue& queue) {
            self.weight.fill(pointer_at<std::byte>(slot), queue);
          },
          "slot"_a, "queue"_a, WithoutGil());
}

}  // namespace welter::python
