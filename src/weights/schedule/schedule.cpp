// Schedules as users see them: their names, and the choice among them on a device.
#include <fmt/core.h>

#include <map>
#include <mutex>

#include "weights/cuda/backend.hpp"
#include "weights/matrix/backend.hpp"
#include "weights/schedule/schedule_rule.hpp"
#include "welter/product.hpp"

namespace welter {

const GpuProperties& scheduled_gpu(Device device) {
  static std::mutex mutex;
  static std::map<int, GpuProperties> known;
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(device.cuda_index); found != known.end()) return found->second;
  backend_for(device);
  GpuProperties gpu = gpu_properties(device);
  if constexpr (cuda::kBuilt) {
    if (gpu.compute_capability == 90) gpu.largest_cluster = cuda::largest_cluster(device);
  }
  return known[device.cuda_index] = gpu;
}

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
  text += fmt::format(" {} {}x{} split {} stages {}", kernel_name(schedule.kernel), schedule.tile_rows,
                      schedule.tile_tokens, schedule.split == kStreamK ? "even" : std::to_string(schedule.split),
                      schedule.stages);
  if (schedule.kernel == Kernel::wgmma) text += fmt::format("+{}", schedule.activation_stages);
  if (schedule.multicast) text += " multicast";
  if (schedule.blocks != 0) text += fmt::format(" blocks {}", schedule.blocks);
  if (schedule.pdl) text += " pdl";
  return text;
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

}  // namespace welter
