#include <limits>

#include "base/driver.hpp"
#include "tune/stack.hpp"

namespace welter {

TuneReport tune_model(const std::filesystem::path& model, std::span<const std::int64_t> tokens,
                      const ModelOptions& loading, TuneOptions options) {
  if (!loading.device.is_cuda() || gpu_count() == 0) {
    throw Error("tune needs a GPU and a CUDA build: " + (loading.device.is_cuda()
                                                             ? driver_status().problem
                                                             : "the CPU product has no schedules to choose from"));
  }
  const GpuProperties& gpu = gpu_properties(loading.device);
  if (options.progress) options.progress("Loading and packing the projections");
  Stack stack(model, loading);
  options.scratch_bytes = std::min(options.scratch_bytes, stack.scratch_room());
  std::vector<Step> steps;
  for (const std::int64_t count : tokens) steps.push_back({count, stack.matrices()});

  // One candidate may fail for lack of something that the others do not need, such as cuBLAS or memory for scratch.
  std::string last_reason;
  const auto timer = [&](const Plan& plan, std::int64_t count) {
    try {
      return stack.seconds(plan, count);
    } catch (const DeviceLost&) {
      throw;
    } catch (const Error& error) {
      if (plan.choices.empty()) throw;
      if (loading.skipped && last_reason != error.what()) loading.skipped(error.what());
      last_reason = error.what();
      return std::numeric_limits<double>::infinity();
    }
  };
  return tune(steps, gpu, timer, options);
}

}  // namespace welter
