#include "welter/linear.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <tuple>

#include "weights/cuda/backend.hpp"
#include "welter/error.hpp"

namespace welter {
namespace {

constexpr std::uintptr_t kExactAlignment = 256;
constexpr std::int32_t kSpareTileBytes = 128;

/// One for each device, so that all layers without a scheduler share the rule's answers.
std::shared_ptr<const Scheduler> built_in_rule(Device device) {
  if (!device.is_cuda()) return std::make_shared<Scheduler>(device);
  gpu_properties(device);  // Throws if there is no such GPU.
  static const auto schedulers = [] {
    std::vector<std::shared_ptr<const Scheduler>> all(gpu_count());
    for (int index = 0; index < gpu_count(); ++index) all[index] = std::make_shared<Scheduler>(Device::cuda(index));
    return all;
  }();
  return schedulers[device.cuda_index];
}

std::shared_ptr<const PackedMatrix> packed(const DenseView& weights, Layout layout, const Queue& queue) {
  return std::make_shared<PackedMatrix>(weights, layout, LayoutPolicy::dense_unless_gain, queue);
}

bool is_as_probed(const Product& product, const Linear& linear) {
  const auto is_aligned = [](const Bf16* values) {
    return reinterpret_cast<std::uintptr_t>(values) % kExactAlignment == 0;
  };
  return is_aligned(product.x) && is_aligned(product.bias) && is_aligned(product.y) &&
         (product.x_stride == 0 || product.x_stride == linear.info().in_features) &&
         (product.y_stride == 0 || product.y_stride == linear.out_features());
}

/// Refuses sizes whose last value would lie past any address, before anything is computed from them.
void check_extent(const Product& product, std::int64_t in_features, std::int64_t out_features) {
  constexpr std::int64_t kMostValues = std::int64_t{1} << 56;
  if (product.tokens < 0) throw Error(fmt::format("a product cannot have {} tokens", product.tokens));
  for (const auto& [stride, width] : {std::pair(product.x_stride, in_features), {product.y_stride, out_features}}) {
    if (product.tokens > 1 && stride != 0 && stride < width) {
      throw Error(fmt::format("a stride of {} is shorter than a token's {} values", stride, width));
    }
    if (product.tokens > 1 && std::max(stride, width) > kMostValues / product.tokens) {
      throw Error(fmt::format("{} tokens that are {} values apart do not fit in memory", product.tokens,
                              std::max(stride, width)));
    }
  }
}

/// The CPU has a kernel for one token and another for several, which add in different orders.
template <class Multiply>
void for_each_token(const Product& product, const Linear& linear, const Multiply& multiply) {
  for (std::int64_t token = 0; token < product.tokens; ++token) {
    Product one = product;
    one.x += token * (product.x_stride != 0 ? product.x_stride : linear.info().in_features);
    one.y += token * (product.y_stride != 0 ? product.y_stride : linear.out_features());
    one.tokens = 1;
    multiply(one);
  }
}

}  // namespace

Linear::Linear(const PackedView& matrix, Device device, LinearOptions options)
    : view_(matrix), device_(device), options_(std::move(options)) {
  if (!options_.scheduler) options_.scheduler = built_in_rule(device);
  if (options_.scheduler->device() != device) {
    throw Error(fmt::format("the plan is on device {} and the matrix on device {}",
                            options_.scheduler->device().cuda_index, device.cuda_index));
  }
  if (options_.epilogue == Epilogue::swiglu && info().out_features % 2 != 0) {
    throw Error(fmt::format("SwiGLU needs gate and up rows in pairs, but the matrix has {} rows", info().out_features));
  }
  if (options_.parts.empty()) options_.parts = {{.count = info().out_features}};
}

Linear::Linear(const std::shared_ptr<const PackedMatrix>& owned, Device device, LinearOptions options)
    : Linear(owned->view(), device, std::move(options)) {
  owned_ = owned;
}

Linear::Linear(const DenseView& weights, Layout layout, const Queue& queue, LinearOptions options)
    : Linear(packed(weights, layout, queue), queue.device, std::move(options)) {}

std::int64_t Linear::out_features() const {
  return info().out_features / (options_.epilogue == Epilogue::swiglu ? 2 : 1);
}

Product Linear::completed(Product product) const {
  product.epilogue = options_.epilogue;
  check_extent(product, info().in_features, out_features());
  return product;
}

void Linear::require_device(const Queue& queue) const {
  if (queue.device == device_) return;
  throw Error(fmt::format("the matrix is on device {} and the queue on device {}", device_.cuda_index,
                          queue.device.cuda_index));
}

Schedule Linear::schedule(const Product& product) const {
  const bool has_table = options_.mode == Mode::exact && options_.exact && is_as_probed(product, *this);
  const int parts = has_table ? options_.exact->find(product.tokens, product.bias != nullptr).value_or(0) : 0;
  return options_.scheduler->route(info(), product.tokens, options_.mode, parts).alone;
}

std::optional<Choice> Linear::ahead(std::int64_t tokens) const {
  return options_.scheduler->route(info(), tokens, options_.mode).ahead;
}

std::size_t Linear::workspace_bytes(const Product& product) const {
  const Product complete = completed(product);
  return welter::workspace_bytes(info(), complete, schedule(complete), device_);
}

std::size_t Linear::workspace_bytes_ahead(const Product& product) const {
  const Product complete = completed(product);
  const std::optional<Choice> choice = ahead(complete.tokens);
  if (!choice) return 0;
  return welter::workspace_bytes(info(), complete, choice->schedule, device_) -
         scratch_bytes(info(), choice->schedule.pipeline);
}

void Linear::multiply(const Product& product, std::span<std::byte> workspace, const Queue& queue) const {
  require_device(queue);
  const Product complete = completed(product);
  const Schedule chosen = schedule(complete);
  const auto run = [&](const Product& part) { welter::multiply(view_, part, chosen, workspace, queue); };
  if (options_.mode == Mode::batch_invariant && !device_.is_cuda()) return for_each_token(complete, *this, run);
  run(complete);
}

void Linear::apply_swiglu(const Bf16* ungated, Bf16* y, std::int64_t tokens, const Queue& queue) const {
  require_device(queue);
  if (options_.epilogue != Epilogue::swiglu || !device_.is_cuda()) {
    throw Error("only a GPU's matrix with the SwiGLU epilogue applies it apart from the product");
  }
  check_extent({.tokens = tokens}, info().out_features, out_features());
  if constexpr (cuda::kBuilt) {
    if (tokens > 0)
      cuda::apply_swiglu({ungated, info().out_features, y, out_features(), tokens, out_features()}, queue);
  }
}

void Linear::multiply_routed(const Routing& routing, const Product& product, const Queue& queue) const {
  require_device(queue);
  if (options_.mode != Mode::fast)
    throw Error("a grouped product of packed experts is neither exact nor batch-invariant");
  Product complete = product;
  complete.epilogue = options_.epilogue;
  welter::multiply_routed(view_, routing, complete, queue);
}

void Linear::gather_rows(std::span<const std::int64_t> rows, Bf16* out, const Queue& queue) const {
  require_device(queue);
  welter::gather_rows(view_, rows, out, queue);
}

void Linear::decode(Bf16* weights, const Queue& queue) const {
  require_device(queue);
  welter::decode(view_, weights, queue);
}

bool is_launched_alike(const MatrixInfo& captured, const MatrixInfo& matrix) {
  const auto launch_of = [](const MatrixInfo& info) {
    return std::tuple(info.layout, info.out_features, info.in_features, info.max_tile_bytes, info.table_bytes);
  };
  return launch_of(captured) == launch_of(matrix);
}

MatrixInfo successor(const MatrixInfo& held, MatrixInfo next) {
  const bool fits = next.layout == held.layout && next.max_tile_bytes <= held.max_tile_bytes;
  next.max_tile_bytes = fits ? held.max_tile_bytes : next.max_tile_bytes + kSpareTileBytes;
  return next;
}

}  // namespace welter
