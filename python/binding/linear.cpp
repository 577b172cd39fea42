// `Linear`, and what it is built from. A product crosses as plain integers, which costs less than any object would.
#include "welter/linear.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding.hpp"
#include "load/merge.hpp"
#include "welter/error.hpp"

namespace welter::python {
namespace {

using namespace nb::literals;

/// Holding the pass in an optional lets Python end it at a known time, and not when it is collected.
struct OpenPass {
  std::optional<Pass> pass;
};

/// A layer within a pass. It has the same two functions for a product as a `Linear`.
struct LayerInPass {
  OpenPass& open;
  const Linear& linear;

  [[nodiscard]] Pass& pass() const {
    if (!open.pass) throw Error("the pass has ended");
    return *open.pass;
  }
};

Product product_at(Address x, Address y, std::int64_t tokens, std::int64_t x_stride, Address bias) {
  return {pointer_at<const Bf16>(x), pointer_at<Bf16>(y), tokens, pointer_at<const Bf16>(bias), x_stride};
}

/// Returns nothing for an exact product that no kernel adds in PyTorch's order.
std::optional<std::size_t> workspace_for(const Linear& linear, Address x, std::int64_t tokens, std::int64_t x_stride,
                                         Address bias) {
  const Product product = product_at(x, 0, tokens, x_stride, bias);
  if (linear.options().mode == Mode::exact && linear.schedule(product).pipeline == Pipeline::full_decode) {
    return std::nullopt;
  }
  return linear.workspace_bytes(product);
}

void multiply_at(const Linear& linear, Address x, Address y, std::int64_t tokens, std::int64_t x_stride, Address bias,
                 Address workspace, std::size_t workspace_bytes, Address stream, int threads) {
  linear.multiply(product_at(x, y, tokens, x_stride, bias), span_at(workspace, workspace_bytes),
                  {linear.device(), pointer_at<void>(stream), threads});
}

void bind_schedulers(nb::module_& module) {
  nb::enum_<Mode>(module, "Mode")
      .value("fast", Mode::fast)
      .value("exact", Mode::exact)
      .value("batch_invariant", Mode::batch_invariant);
  nb::enum_<Epilogue>(module, "Epilogue")
      .value("none", Epilogue::none)
      .value("swiglu", Epilogue::swiglu)
      .value("swiglu_eager", Epilogue::swiglu_eager)
      .value("swiglu_compiled", Epilogue::swiglu_compiled);
  nb::class_<Scheduler>(module, "Scheduler")
      .def(
          "__init__", [](Scheduler* self, int cuda_index) { new (self) Scheduler(Device{cuda_index}); }, "cuda_index"_a)
      .def_prop_rw("plan", &Scheduler::plan, &Scheduler::follow);
  nb::class_<ExactSchedules>(module, "ExactSchedules")
      .def(nb::init<>())
      .def("set", &ExactSchedules::set, "tokens"_a, "has_bias"_a, "parts"_a)
      .def("find", &ExactSchedules::find, "tokens"_a, "has_bias"_a);
}

void bind_passes(nb::module_& module) {
  using Order = std::vector<const Linear*>;
  nb::class_<LayerInPass>(module, "LayerInPass")
      .def(
          "workspace_bytes",
          [](const LayerInPass& self, Address x, std::int64_t tokens, std::int64_t x_stride, Address bias) {
            return self.pass().workspace_bytes(self.linear, product_at(x, 0, tokens, x_stride, bias));
          },
          "x"_a, "tokens"_a, "x_stride"_a, "bias"_a)
      .def(
          "multiply",
          [](const LayerInPass& self, Address x, Address y, std::int64_t tokens, std::int64_t x_stride, Address bias,
             Address workspace, std::size_t workspace_bytes, Address /*stream*/, int /*threads*/) {
            self.pass().multiply(self.linear, product_at(x, y, tokens, x_stride, bias),
                                 span_at(workspace, workspace_bytes));
          },
          "x"_a, "y"_a, "tokens"_a, "x_stride"_a, "bias"_a, "workspace"_a, "workspace_bytes"_a, "stream"_a, "threads"_a,
          WithoutGil());
  nb::class_<OpenPass>(module, "Pass")
      .def(
          "__init__",
          [](OpenPass* self, const Order& order, std::int64_t tokens, Address slots, std::size_t slot_bytes,
             const Queue& queue, Address side_stream) {
            new (self) OpenPass{std::optional<Pass>(std::in_place, order, tokens, span_at(slots, slot_bytes), queue,
                                                    pointer_at<void>(side_stream), slot_bytes)};
          },
          "order"_a, "tokens"_a, "slots"_a, "slot_bytes"_a, "queue"_a, "side_stream"_a)
      .def_static(
          "slot_bytes",
          [](const Order& order, std::int64_t tokens, std::size_t room_bytes) {
            return Pass::slot_bytes(order, tokens, room_bytes);
          },
          "order"_a, "tokens"_a, "room_bytes"_a)
      .def(
          "layer",
          [](OpenPass& self, const Linear& linear) {
            return LayerInPass{self, linear};
          },
          "linear"_a, nb::keep_alive<0, 1>(), nb::keep_alive<0, 2>())
      .def("finish", [](OpenPass& self) { self.pass.reset(); });
}

void bind_merging(nb::module_& module) {
  nb::list groups;
  for (const MergeGroup& group : merge_groups()) groups.append(nb::make_tuple(group.names, group.is_gated));
  module.attr("MERGE_GROUPS") = groups;
  module.def(
      "place_parts",
      [](const std::vector<std::int64_t>& heights, bool interleaved) {
        nb::list slices;
        for (const auto& [first, count, step] : place_parts(heights, interleaved)) {
          slices.append(nb::make_tuple(first, first + count * step, step));
        }
        return slices;
      },
      "heights"_a, "interleaved"_a);
}

}  // namespace

void bind_linear(nb::module_& module) {
  bind_schedulers(module);
  bind_passes(module);
  bind_merging(module);
  module.def("is_launched_alike", &is_launched_alike, "captured"_a, "matrix"_a);
  module.def("successor", &successor, "held"_a, "next"_a);
  nb::class_<Linear>(module, "Linear")
      .def(
          "__init__",
          [](Linear* self, const MatrixInfo& info, Address data, const std::shared_ptr<Scheduler>& scheduler, Mode mode,
             Epilogue epilogue, const std::shared_ptr<ExactSchedules>& exact) {
            new (self) Linear(PackedView{info, pointer_at<const std::byte>(data)}, scheduler->device(),
                              {epilogue, mode, scheduler, exact});
          },
          "info"_a, "data"_a, "scheduler"_a, "mode"_a, "epilogue"_a, "exact"_a.none())
      .def(
          "schedule",
          [](const Linear& linear, std::int64_t tokens, bool has_bias) {
            alignas(256) static constexpr Bf16 kAnyBias = 0;
            return linear.schedule({.tokens = tokens, .bias = has_bias ? &kAnyBias : nullptr});
          },
          "tokens"_a, "has_bias"_a = false)
      .def("ahead", &Linear::ahead, "tokens"_a)
      .def("workspace_bytes", &workspace_for, "x"_a, "tokens"_a, "x_stride"_a, "bias"_a)
      .def("multiply", &multiply_at, "x"_a, "y"_a, "tokens"_a, "x_stride"_a, "bias"_a, "workspace"_a,
           "workspace_bytes"_a, "stream"_a, "threads"_a, WithoutGil())
      .def(
          "multiply_grouped",
          [](const Linear& linear, Address token_ends, std::size_t experts, Address sources, std::int64_t source_tokens,
             bool is_settled, bool is_unsplit, Address scales, Address x, Address y, std::int64_t tokens,
             std::int64_t x_stride, const Queue& queue) {
            const Routing routing{span_at<const std::int32_t>(token_ends, experts),
                                  pointer_at<const std::int32_t>(sources),
                                  source_tokens,
                                  is_settled,
                                  is_unsplit,
                                  pointer_at<const float>(scales)};
            linear.multiply_routed(routing, product_at(x, y, tokens, x_stride, 0), queue);
          },
          "token_ends"_a, "experts"_a, "sources"_a, "source_tokens"_a, "is_settled"_a, "is_unsplit"_a, "scales"_a,
          "x"_a, "y"_a, "tokens"_a, "x_stride"_a, "queue"_a, WithoutGil())
      .def(
          "gather_rows",
          [](const Linear& linear, Address rows, std::size_t row_count, Address out, const Queue& queue) {
            linear.gather_rows(span_at<const std::int64_t>(rows, row_count), pointer_at<Bf16>(out), queue);
          },
          "rows"_a, "row_count"_a, "out"_a, "queue"_a, WithoutGil())
      .def(
          "decode",
          [](const Linear& linear, Address weights, const Queue& queue) {
            linear.decode(pointer_at<Bf16>(weights), queue);
          },
          "weights"_a, "queue"_a, WithoutGil());
}

}  // namespace welter::python
