#include "weights/schedule/generation.hpp"

#include <mutex>
#include <vector>

#include "base/gpu.hpp"
#include "welter/error.hpp"

namespace welter {

std::span<const Generation* const> all_generations() {
  static const std::array generations{&sm90(), &sm80()};
  return generations;
}

const Generation& generation_of(Kernel kernel) {
  for (const Generation* generation : all_generations()) {
    if (generation->traits.kernel == kernel) return *generation;
  }
  throw Error("the schedule has no valid kernel");
}

const Generation& generation_of(const GpuProperties& gpu) {
  for (const Generation* generation : all_generations()) {
    if (!generation->objection_to_gpu(gpu)) return *generation;
  }
  throw Error(gpu.name + " runs none of Welter's kernels");
}

const GpuProperties& scheduled_gpu(Device device) {
  struct Entry {
    std::once_flag once;
    GpuProperties properties;
  };
  // Asking a GPU creates a context on it, so each is asked only when it is first used.
  static std::vector<Entry> entries(gpu_count());
  const GpuProperties& gpu = gpu_properties(device);
  require_supported(device);
  Entry& entry = entries[device.cuda_index];
  std::call_once(entry.once, [&] { entry.properties = generation_of(gpu).usable_properties(device); });
  return entry.properties;
}

}  // namespace welter
