#include "tune/stack.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/synthetic.hpp"
#include "base/text.hpp"
#include "load/budget.hpp"

namespace welter {
namespace {

/// A trial replays its step for about this long, and at least twice.
constexpr double kTrialMicroseconds = 10'000;
constexpr int kMostReplays = 50;

/// The bytes of the tensors that are in no projection.
std::int64_t other_bytes(const TensorReader& reader, std::span<const Projection> projections) {
  std::uint64_t bytes = 0;
  for (const TensorEntry& tensor : reader.tensors()) bytes += tensor.type.bytes();
  for (const Projection& projection : projections) {
    for (const std::size_t index : projection.tensors) bytes -= reader.tensors()[index].type.bytes();
  }
  return static_cast<std::int64_t>(bytes);
}

std::vector<MatrixSizes> measure_all(const TensorReader& reader, std::span<const Projection> projections,
                                     const Queue& queue) {
  std::vector<MatrixSizes> sizes;
  for (const Projection& projection : projections) {
    const DenseMatrix weights = read_projection(reader, projection, queue);
    const auto bytes_in = [&](Layout layout) { return resident_bytes(weights.view, layout, Unpacked::plain, queue); };
    sizes.push_back({bytes_in(Layout::palette), bytes_in(Layout::huffman), projection.is_multiplied});
  }
  return sizes;
}

}  // namespace

Stack::Stack(const std::filesystem::path& model, const ModelOptions& options)
    : watch_(options.device, options.threads),
      side_(options.device, options.threads),
      scheduler_(std::make_shared<Scheduler>(options.device)) {
  const Queue queue = watch_.queue();
  const TensorReader reader(model);
  const std::vector<Projection> projections = projections_of(reader.tensors(), options.merges);
  if (std::ranges::none_of(projections, &Projection::is_multiplied)) {
    throw Error(fmt::format("{} has no BF16 matrix to tune", printable(model.string())));
  }

  std::vector layouts(projections.size(), options.layout);
  if (options.memory_bytes) {
    const std::vector<MatrixSizes> sizes = measure_all(reader, projections, queue);
    const std::int64_t others = other_bytes(reader, projections);
    layouts = choose_layouts(sizes, others, *options.memory_bytes);
    std::int64_t room = *options.memory_bytes - others;
    for (std::size_t index = 0; index < sizes.size(); ++index) {
      room -= layouts[index] == Layout::huffman ? sizes[index].huffman_bytes : sizes[index].palette_bytes;
    }
    scratch_room_ = std::min<std::size_t>(room, kMostScratchBytes);
  }
  for (std::size_t index = 0; index < projections.size(); ++index) {
    const Projection& projection = projections[index];
    if (!projection.is_multiplied) continue;
    layers_.emplace_back(reader, projection.tensors, layouts[index], queue,
                         LinearOptions{.epilogue = projection.epilogue, .scheduler = scheduler_});
  }
}

std::vector<MatrixInfo> Stack::matrices() const {
  std::vector<MatrixInfo> infos;
  infos.reserve(layers_.size());
  for (const Linear& layer : layers_) infos.push_back(layer.info());
  return infos;
}

/// Every product reads the same input, so that no value overflows. Each still waits for the one before.
void Stack::make_activations(std::int64_t tokens) {
  if (tokens <= activation_tokens_) return;
  const Queue queue = watch_.queue();
  const std::vector<MatrixInfo> infos = matrices();
  const std::int64_t widest = std::ranges::max(infos, {}, &MatrixInfo::in_features).in_features;
  const std::int64_t tallest = std::ranges::max(infos, {}, &MatrixInfo::out_features).out_features;
  const std::vector<Bf16> values = synthetic_weights("gaussian", tokens, widest, 1);
  make_room(x_, values.size() * sizeof(Bf16), queue.device);
  make_room(y_, tokens * tallest * sizeof(Bf16), queue.device);
  copy_bytes(std::as_bytes(std::span(values)), x_.data(), queue);
  synchronize(queue);
  activation_tokens_ = tokens;
}

double Stack::seconds(const Plan& plan, std::int64_t tokens) {
  const Queue queue = watch_.queue();
  make_activations(tokens);
  scheduler_->follow(plan);
  const Product product{.x = x_.as<Bf16>(), .y = y_.as<Bf16>(), .tokens = tokens};
  std::vector<const Linear*> order;
  for (const Linear& layer : layers_) {
    order.push_back(&layer);
    const std::size_t bytes =
        layer.ahead(tokens) ? layer.workspace_bytes_ahead(product) : layer.workspace_bytes(tokens);
    make_room(workspace_, bytes, queue.device);
  }
  make_room(slots_, Pass::slot_bytes(order, tokens), queue.device);

  const Recording step = watch_.record([&] {
    Pass pass(order, tokens, slots_.span(), queue, side_.queue().stream);
    for (const Linear& layer : layers_) pass.multiply(layer, product, workspace_.span());
  });
  const double first = watch_.time(step, 1).front();  // The first replay is slowed by the graph's upload.
  std::vector<double> microseconds =
      watch_.time(step, static_cast<int>(std::clamp<double>(kTrialMicroseconds / first, 2, kMostReplays)));
  std::ranges::sort(microseconds);
  return 1e-6 * microseconds[(microseconds.size() - 1) / 2];
}

}  // namespace welter
