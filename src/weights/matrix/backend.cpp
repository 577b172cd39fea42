#include "weights/matrix/backend.hpp"

#include "weights/cpu/backend.hpp"
#include "weights/cuda/backend.hpp"

namespace welter {

const layout::Backend& backend_for(Device device) {
  if (!device.is_cuda()) return cpu::backend();
  require_supported(device);
  if constexpr (cuda::kBuilt) return cuda::backend();
  __builtin_unreachable();  // A CPU-only build has no GPU to give the properties of.
}

}  // namespace welter
