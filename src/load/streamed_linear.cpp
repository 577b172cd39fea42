#include "load/streamed_linear.hpp"

#include <fmt/core.h>

#include "load/event.hpp"
#include "load/ring.hpp"
#include "welter/error.hpp"

namespace welter {
namespace {

constexpr std::uintptr_t kMatrixAlignment = 16;  // The product checks the rest of the workspace itself.

std::shared_ptr<std::byte> host_memory(std::size_t bytes, [[maybe_unused]] Device reader) {
#ifdef WELTER_HAS_CUDA
  if (reader.is_cuda()) {
    const cuda::DeviceGuard guard(reader);
    void* memory = nullptr;
    cuda::check(cudaMallocHost(&memory, bytes), "allocating pinned memory");
    return {static_cast<std::byte*>(memory),
            [reader](std::byte* pinned) { cuda::on_device(reader, [&] { cudaFreeHost(pinned); }); }};
  }
#endif
  const auto buffer = std::make_shared<Buffer>(bytes, Device::cpu());
  return {buffer, buffer->data()};
}

std::shared_ptr<std::byte> copy_on_host(const Linear& linear, const Queue& queue) {
  if (queue.device != linear.device()) {
    throw Error(fmt::format("the matrix is on device {} and the queue on device {}", linear.device().cuda_index,
                            queue.device.cuda_index));
  }
  const std::span packed(linear.view().data, linear.info().packed_bytes);
  std::shared_ptr<std::byte> copy = host_memory(packed.size(), queue.device);
  copy_bytes(packed, copy.get(), queue);
  synchronize(queue);
  return copy;
}

}  // namespace

StreamedLinear::StreamedLinear(const Linear& resident, std::shared_ptr<Streamer> streamer, const Queue& queue)
    : bytes_(copy_on_host(resident, queue)),
      linear_({resident.info(), bytes_.get()}, resident.device(), resident.options()),
      weight_(std::move(streamer), std::span(linear_.view().data, linear_.info().packed_bytes), queue) {}

std::size_t StreamedLinear::slot_bytes() const { return round_up(weight_.slot_bytes(), kSlotAlignment); }

std::size_t StreamedLinear::workspace_bytes(const Product& product) const {
  return slot_bytes() + linear_.workspace_bytes(product);
}

void StreamedLinear::multiply(const Product& product, std::span<std::byte> workspace, const Queue& queue) const {
  if (const std::size_t needed = workspace_bytes(product); workspace.size() < needed) {
    throw Error(fmt::format("the workspace has {} bytes and needs {}", workspace.size(), needed));
  }
  if (reinterpret_cast<std::uintptr_t>(workspace.data()) % kMatrixAlignment != 0) {
    throw Error(fmt::format("the workspace must be aligned to {} bytes", kSlotAlignment));
  }
  const auto multiply_from = [&](const std::byte* slot) {
    Linear({linear_.info(), slot}, linear_.device(), linear_.options())
        .multiply(product, workspace.subspan(slot_bytes()), queue);
  };
  const std::byte* slot = weight_.take(queue);
  if (slot == nullptr) {
    weight_.fill(workspace.data(), queue);
    return multiply_from(workspace.data());
  }
  try {
    multiply_from(slot);
  } catch (...) {
    weight_.release(queue);
    throw;
  }
  weight_.release(queue);
}

}  // namespace welter
