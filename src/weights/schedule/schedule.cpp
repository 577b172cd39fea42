#include "weights/schedule/schedule.hpp"

#include <fmt/core.h>

#include "weights/schedule/generation.hpp"
#include "weights/schedule/rule.hpp"
#include "welter/error.hpp"

namespace welter {

std::string pipeline_name(Pipeline pipeline, Layout layout) {
  switch (pipeline) {
    case Pipeline::direct:
      return fmt::format("direct-{}", layout_name(layout));
    case Pipeline::full_decode:
      return "full-decode";
    case Pipeline::exponent_decode:
      return "exponent-decode";
    case Pipeline::palette_transcode:
      return "palette-transcode";
  }
  throw Error("the schedule has no valid pipeline");
}

Pipeline parse_pipeline(std::string_view name) {
  if (name == "direct") return Pipeline::direct;
  for (const Pipeline pipeline :
       {Pipeline::direct, Pipeline::full_decode, Pipeline::exponent_decode, Pipeline::palette_transcode}) {
    for (const Layout layout : all_layouts()) {
      if (name == pipeline_name(pipeline, layout)) return pipeline;
    }
  }
  throw Error(fmt::format(
      "unknown pipeline {:?}; the pipelines are direct (also as direct-LAYOUT), full-decode, exponent-decode and "
      "palette-transcode",
      name));
}

std::string_view kernel_name(Kernel kernel) { return kernel == Kernel::wgmma ? "wgmma" : "mma"; }

Kernel parse_kernel(std::string_view name) {
  for (const Kernel kernel : {Kernel::wgmma, Kernel::mma}) {
    if (name == kernel_name(kernel)) return kernel;
  }
  throw Error(fmt::format("unknown kernel {:?}; the kernels are wgmma and mma", name));
}

std::string describe(const Schedule& schedule, Layout layout) {
  std::string text = pipeline_name(schedule.pipeline, layout);
  if (schedule.pipeline == Pipeline::full_decode) return text;
  text += fmt::format(" {} {}x{} split {}", kernel_name(schedule.kernel), schedule.tile_rows, schedule.tile_tokens,
                      schedule.split == kStreamK ? "even" : std::to_string(schedule.split));
  if (schedule.adds_in_workspace) text += " in workspace";
  if (generation_of(schedule.kernel).traits.has_activation_ring) {
    text += fmt::format(" stages {}+{}", schedule.stages, schedule.activation_stages);
  }
  if (schedule.multicast) text += " multicast";
  if (schedule.blocks != 0) text += fmt::format(" blocks {}", schedule.blocks);
  if (schedule.pdl) text += " pdl";
  return text;
}

Layout multiplied_layout(Layout resident, Pipeline pipeline) {
  if (pipeline == Pipeline::direct) return resident;
  return pipeline == Pipeline::palette_transcode ? Layout::palette : Layout::dense;
}

bool pipeline_applies(Layout resident, Pipeline pipeline) {
  if (pipeline == Pipeline::direct || pipeline == Pipeline::full_decode) return true;
  return resident == Layout::huffman &&
         (pipeline == Pipeline::exponent_decode || pipeline == Pipeline::palette_transcode);
}

std::size_t scratch_bytes(const MatrixInfo& matrix, Pipeline pipeline) {
  if (!pipeline_applies(matrix.layout, pipeline)) {
    throw Error(fmt::format("the {} pipeline does not apply to the {} layout", pipeline_name(pipeline, matrix.layout),
                            layout_name(matrix.layout)));
  }
  if (pipeline == Pipeline::direct) return 0;
  if (pipeline == Pipeline::full_decode) {
    return round_up(matrix.out_features * matrix.in_features * sizeof(Bf16), kWorkspaceAlignment);
  }
  return layout::geometry_of(matrix).all_steps() * layout::code_step_bytes(multiplied_layout(matrix.layout, pipeline));
}

Schedule default_schedule(const MatrixInfo& matrix, std::int64_t tokens, Device device) {
  return device.is_cuda() ? best_schedule(matrix, tokens, scheduled_gpu(device)) : Schedule{};
}

std::optional<Schedule> schedule_in_parts(const MatrixInfo& matrix, std::int64_t tokens, int parts, Device device) {
  if (parts < 1) throw Error(fmt::format("a sum cannot have {} parts", parts));
  if (device.is_cuda()) return best_schedule_in_parts(matrix, tokens, parts, scheduled_gpu(device));
  return parts == 1 ? std::optional(Schedule{}) : std::nullopt;
}

std::vector<Schedule> candidate_schedules(const MatrixInfo& matrix, std::int64_t tokens, Device device) {
  return device.is_cuda() ? promising_schedules(matrix, tokens, scheduled_gpu(device)) : std::vector{Schedule{}};
}

std::vector<Schedule> candidate_schedules(const MatrixInfo& matrix, std::int64_t tokens, Kernel kernel, Device device) {
  return kernel_schedules({matrix, std::max<std::int64_t>(tokens, 1), scheduled_gpu(device)}, generation_of(kernel));
}

}  // namespace welter
