#include "welter/linear.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <tuple>

#include "weights/linear/product.hpp"
#include "weights/matrix/decode.hpp"
#include "welter/error.hpp"

namespace welter {
namespace {

constexpr std::uintptr_t kExactAlignment = 256;
constexpr std::int32_t kSpareTileBytes = 128;

/// Each GPU has one such scheduler, so that it remembers the answers for all layers that were given none.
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

/// How the products of one token count run.
struct Linear::Resolved {
  /// Everything that the answer depends on and that can change.
  struct Key {
    std::int64_t tokens;
    bool has_table;  // The `ExactSchedules` apply to this product.
    bool has_bias;
    std::uint64_t plan_revision;
    std::uint64_t table_revision;

    bool operator==(const Key&) const = default;
  };

  Key key;
  ScheduledProduct alone;
  std::optional<Choice> ahead;
};

/// Holds the latest answer. No thread ever waits for it: one that finds it busy resolves the product for itself. That
/// also keeps it safe in the child of a fork.
struct Linear::LastResolved {
  std::optional<Resolved> find(const Resolved::Key& key) {
    if (is_busy.test_and_set(std::memory_order_acquire)) return std::nullopt;
    const std::optional<Resolved> found = resolved && resolved->key == key ? resolved : std::nullopt;
    is_busy.clear(std::memory_order_release);
    return found;
  }

  void keep(const Resolved& latest) {
    if (is_busy.test_and_set(std::memory_order_acquire)) return;
    resolved = latest;
    is_busy.clear(std::memory_order_release);
  }

  std::atomic_flag is_busy;
  std::optional<Resolved> resolved;
};

Linear::Linear(const PackedView& matrix, Device device, LinearOptions options)
    : view_(matrix), device_(device), options_(std::move(options)), last_(std::make_shared<LastResolved>()) {
  if (!options_.scheduler) options_.scheduler = built_in_rule(device);
  if (options_.scheduler->device() != device) {
    throw Error(fmt::format("the plan is on device {} and the matrix on device {}",
                            options_.scheduler->device().cuda_index, device.cuda_index));
  }
  if (is_gated(options_.epilogue) && info().out_features % 2 != 0) {
    throw Error(fmt::format("SwiGLU needs gate and up rows in pairs, but the matrix has {} rows", info().out_features));
  }
}

Linear::Linear(const std::shared_ptr<const PackedMatrix>& owned, Device device, LinearOptions options)
    : Linear(owned->view(), device, std::move(options)) {
  owned_ = owned;
}

Linear::Linear(const DenseView& weights, Layout layout, const Queue& queue, LinearOptions options)
    : Linear(packed(weights, layout, queue), queue.device, std::move(options)) {}

std::int64_t Linear::out_features() const { return info().out_features / (is_gated(options_.epilogue) ? 2 : 1); }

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

Linear::Resolved Linear::resolve(const Product& product) const {
  const bool has_table = options_.mode == Mode::exact && options_.exact && is_as_probed(product, *this);
  // The revisions are read before the answers, so an answer is never taken for newer than it is.
  const Resolved::Key key{product.tokens, has_table, has_table && product.bias != nullptr,
                          options_.scheduler->revision_, has_table ? options_.exact->revision_.load() : 0};
  if (const std::optional<Resolved> known = last_->find(key)) return *known;

  const int parts = has_table ? options_.exact->find(key.tokens, key.has_bias).value_or(0) : 0;
  const Scheduler::Route route = options_.scheduler->route(info(), key.tokens, options_.mode, parts);
  const Resolved resolved{key, {info(), key.tokens, route.alone, device_}, route.ahead};
  last_->keep(resolved);
  return resolved;
}

Schedule Linear::schedule(const Product& product) const { return resolve(product).alone.schedule(); }

std::optional<Choice> Linear::ahead(std::int64_t tokens) const {
  return options_.mode == Mode::fast ? resolve({.tokens = tokens}).ahead : std::nullopt;
}

std::size_t Linear::workspace_bytes(const Product& product) const {
  const Product complete = completed(product);
  return resolve(complete).alone.workspace_bytes(complete);
}

std::size_t Linear::workspace_bytes_ahead(const Product& product) const {
  const Product complete = completed(product);
  const std::optional<Choice> choice = ahead(complete.tokens);
  if (!choice) return 0;
  return ScheduledProduct(info(), complete.tokens, choice->schedule, device_).prepared_workspace_bytes(complete);
}

void Linear::multiply(const Product& product, std::span<std::byte> workspace, const Queue& queue) const {
  require_device(queue);
  const Product complete = completed(product);
  const auto run = [&](const Product& part) { resolve(part).alone.multiply(view_.data, part, workspace, queue); };
  if (options_.mode == Mode::batch_invariant && !device_.is_cuda()) return for_each_token(complete, *this, run);
  run(complete);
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
