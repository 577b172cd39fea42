#include "rig.hpp"

namespace welter::bench {

std::unique_ptr<Rig> make_rig(Device device, int threads) {
  if (!device.is_cuda()) return make_cpu_rig(threads);
  gpu_properties(device);  // Throws, with the cause, in a CPU-only build too.
#ifdef WELTER_HAS_CUDA
  return make_gpu_rig(device);
#else
  return nullptr;
#endif
}

void make_room(Buffer& buffer, std::size_t bytes, Device device) {
  if (buffer.size() < bytes) buffer = Buffer(bytes, device);
}

}  // namespace welter::bench
