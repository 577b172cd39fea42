// Checks a product, and runs the steps of its pipeline.
#include "welter/product.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "weights/cpu/product.hpp"
#include "weights/cuda/backend.hpp"
#include "weights/linear/cublas.hpp"
#include "weights/matrix/backend.hpp"
#include "weights/schedule/fused_plan.hpp"
#include "weights/schedule/schedule_rule.hpp"

namespace welter {
namespace {

constexpr std::int64_t kMaxTokens = 1 << 30;
constexpr std::int64_t kMostRoutedValues = std::int64_t{1} << 34;  // The kernel counts x in 32 bits of vectors.
constexpr std::size_t kWorkspaceAlignment = 256;
constexpr std::int64_t kVectorValues = 16 / sizeof(Bf16);

/// The product with its strides filled in. `rows` is the height of one group.
Product checked(const MatrixInfo& matrix, std::int64_t rows, Product product, std::int64_t source_tokens = 0) {
  if (product.tokens < 0 || product.tokens > kMaxTokens) {
    throw Error(fmt::format("a product takes from 0 to {} tokens, not {}", kMaxTokens, product.tokens));
  }
  if (product.epilogue == Epilogue::swiglu && rows % 2 != 0) {
    throw Error(fmt::format("SwiGLU needs gate and up rows in pairs, but the matrix has {} rows", rows));
  }
  const std::int64_t width = cuda::output_width(rows, product.epilogue);
  if (product.x_stride == 0 || (product.tokens == 1 && source_tokens <= 1)) product.x_stride = matrix.in_features;
  if (product.y_stride == 0 || product.tokens == 1) product.y_stride = width;
  if (product.x_stride < matrix.in_features || product.y_stride < width) {
    throw Error(fmt::format("the strides {} and {} are shorter than the input's {} and the output's {} values",
                            product.x_stride, product.y_stride, matrix.in_features, width));
  }
  return product;
}

void check_pipeline(Layout layout, Pipeline pipeline) {
  if (!pipeline_applies(layout, pipeline)) {
    throw Error(fmt::format("the {} pipeline does not apply to the {} layout", pipeline_name(pipeline, layout),
                            layout_name(layout)));
  }
}

void check_schedule(const MatrixInfo& matrix, const Schedule& schedule, Device device) {
  check_pipeline(matrix.layout, schedule.pipeline);
  if (schedule.pipeline == Pipeline::full_decode) return;
  if (const auto objection = objection_to(matrix, schedule, scheduled_gpu(device))) {
    throw Error(fmt::format("cannot run \"{}\": {}", describe(schedule, matrix.layout), *objection));
  }
}

void check_memory(std::span<const std::byte> memory, std::size_t needed, std::string_view name) {
  if (memory.size() < needed) throw Error(fmt::format("the {} has {} bytes and needs {}", name, memory.size(), needed));
  if (needed > 0 && reinterpret_cast<std::uintptr_t>(memory.data()) % kWorkspaceAlignment != 0) {
    throw Error(fmt::format("the {} must be aligned to {} bytes", name, kWorkspaceAlignment));
  }
}

bool is_vector_aligned(const Product& product) {
  return reinterpret_cast<std::uintptr_t>(product.x) % 16 == 0 &&
         (product.tokens == 1 || product.x_stride % kVectorValues == 0);
}

/// The workspace after the scratch: a buffer for staging values, then one for the kernel's own use.
struct WorkspacePlan {
  std::size_t staging_bytes = 0;
  std::size_t kernel_bytes = 0;

  /// cuBLAS stages its output for SwiGLU. A fused kernel stages input that its vector loads could not read.
  WorkspacePlan(const MatrixInfo& matrix, const Product& product, const Schedule& schedule) {
    std::int64_t staged_width = 0;
    if (schedule.pipeline == Pipeline::full_decode) {
      if (product.epilogue == Epilogue::swiglu) staged_width = matrix.out_features;
      kernel_bytes = kCublasWorkspaceBytes;
    } else {
      if (!is_vector_aligned(product)) staged_width = round_up(matrix.in_features, kVectorValues);
      kernel_bytes = plan_fused(matrix, product.tokens, 0, schedule).workspace_bytes();
    }
    staging_bytes = round_up(product.tokens * staged_width * sizeof(Bf16), kWorkspaceAlignment);
  }

  [[nodiscard]] std::size_t total_bytes() const { return staging_bytes + kernel_bytes; }
};

/// A value that no workspace holds, but for a chance of 2⁻⁶³. It is never 0.
[[maybe_unused]] std::uint64_t new_nonce() {
  thread_local std::mt19937_64 random(std::random_device{}());
  return random() | 1;
}

void run_cublas(const DenseView& weights, const Product& product, Bf16* staging, std::span<std::byte> workspace,
                const Queue& queue) {
  if constexpr (cuda::kBuilt) {
    if (product.epilogue == Epilogue::none) return cublas_multiply(weights, product, workspace, queue);
    const Product ungated{product.x, staging, product.tokens, product.bias, product.x_stride, weights.out_features};
    cublas_multiply(weights, ungated, workspace, queue);
    cuda::apply_swiglu(
        {staging, weights.out_features, product.y, product.y_stride, product.tokens, weights.out_features / 2}, queue);
  }
}

/// `groups` lacks its rows.
void run_fused(const MatrixInfo& info, const layout::Sections& matrix, const Product& product, cuda::Groups groups,
               const Schedule& schedule, Bf16* staging, std::span<std::byte> workspace, const Queue& queue) {
  if constexpr (cuda::kBuilt) {
    const FusedPlan plan = plan_fused(info, product.tokens, groups.token_ends != nullptr ? groups.count : 0, schedule);
    groups.rows = matrix.geometry.out_features / groups.count;
    cuda::FusedArguments arguments{.matrix = matrix,
                                   .x = product.x,
                                   .x_stride = round_up(product.x_stride, kVectorValues),
                                   .tokens = static_cast<int>(product.tokens),
                                   .output = {product.y, product.y_stride, product.bias, product.epilogue},
                                   .groups = groups,
                                   .partition = plan.partition,
                                   .shared = plan.shared,
                                   .partials = reinterpret_cast<float*>(workspace.data())};
    if (plan.flag_bytes > 0) {
      arguments.flags = reinterpret_cast<std::uint64_t*>(workspace.data() + plan.partial_bytes);
      arguments.nonce = new_nonce();
    }
    if (staging != nullptr && !is_vector_aligned(product)) {
      arguments.x = staging;
      arguments.x_stride = round_up(info.in_features, kVectorValues);
      cuda::copy_rows({product.x, product.x_stride, staging, arguments.x_stride, product.tokens, info.in_features},
                      queue);
    }
    cuda::launch_fused(arguments, schedule, queue);
  }
}

void run_routed_on_cpu(const layout::Sections& experts, const Routing& routing, const Product& product,
                       const Queue& queue) {
  const std::span<const std::int32_t> token_ends = routing.token_ends;
  if (token_ends.front() < 0 || token_ends.back() > product.tokens || !std::ranges::is_sorted(token_ends)) {
    throw Error(fmt::format("token_ends must ascend, from 0 or more to at most the {} tokens", product.tokens));
  }
  const std::span sources(routing.sources, routing.sources != nullptr ? token_ends.back() : 0);
  if (std::ranges::any_of(sources, [&](std::int32_t token) { return token < 0 || token >= routing.source_tokens; })) {
    throw Error(fmt::format("the routing names a token that is not among the {} of x", routing.source_tokens));
  }
  const int width = experts.geometry.in_features;
  const int rows = experts.geometry.out_features / static_cast<int>(token_ends.size());
  std::vector<Bf16> gathered;
  for (int expert = 0; expert < std::ssize(token_ends); ++expert) {
    const std::int64_t first_token = expert == 0 ? 0 : token_ends[expert - 1];
    Product part = product;
    part.y += first_token * part.y_stride;
    part.tokens = token_ends[expert] - first_token;
    if (part.tokens == 0) continue;
    if (sources.empty()) {
      part.x += first_token * part.x_stride;
    } else {
      gathered.clear();
      for (const std::int32_t token : sources.subspan(first_token, part.tokens)) {
        std::copy_n(product.x + token * product.x_stride, width, std::back_inserter(gathered));
      }
      part.x = gathered.data();
      part.x_stride = width;
    }
    cpu::multiply(experts, expert * rows, rows, part, queue);
  }
}

}  // namespace

std::size_t scratch_bytes(const MatrixInfo& matrix, Pipeline pipeline) {
  check_pipeline(matrix.layout, pipeline);
  if (pipeline == Pipeline::direct) return 0;
  if (pipeline == Pipeline::full_decode) {
    return round_up(matrix.out_features * matrix.in_features * sizeof(Bf16), kWorkspaceAlignment);
  }
  return layout::geometry_of(matrix).all_steps() * layout::code_step_bytes(multiplied_layout(matrix.layout, pipeline));
}

std::size_t workspace_bytes(const MatrixInfo& matrix, const Product& product, const Schedule& schedule, Device device) {
  if (!device.is_cuda() || product.tokens == 0) return 0;
  check_schedule(matrix, schedule, device);
  return scratch_bytes(matrix, schedule.pipeline) +
         WorkspacePlan(matrix, checked(matrix, matrix.out_features, product), schedule).total_bytes();
}

void prepare(const PackedView& matrix, Pipeline pipeline, std::span<std::byte> scratch, const Queue& queue,
             int multiprocessors) {
  check_memory(scratch, scratch_bytes(matrix.info, pipeline), "scratch");
  if (pipeline == Pipeline::full_decode) {
    decode(matrix, reinterpret_cast<Bf16*>(scratch.data()), queue, multiprocessors);
  } else if (pipeline != Pipeline::direct) {
    backend_for(queue.device)
        .transcode(layout::sections_of(matrix), multiplied_layout(matrix.info.layout, pipeline), scratch.data(), queue,
                   multiprocessors);
  }
}

void multiply_prepared(const PackedView& matrix, std::span<const std::byte> scratch, const Product& product,
                       const Schedule& schedule, std::span<std::byte> workspace, const Queue& queue) {
  const MatrixInfo& info = matrix.info;
  const Product complete = checked(info, info.out_features, product);
  if (complete.tokens == 0) return;
  layout::Sections sections = layout::sections_of(matrix);
  if (!queue.device.is_cuda()) return cpu::multiply(sections, 0, sections.geometry.out_features, complete, queue);

  check_schedule(info, schedule, queue.device);
  const WorkspacePlan plan(info, complete, schedule);
  check_memory(scratch, scratch_bytes(info, schedule.pipeline), "scratch");
  check_memory(workspace, plan.total_bytes(), "workspace");
  auto* staging = reinterpret_cast<Bf16*>(workspace.data());
  workspace = workspace.subspan(plan.staging_bytes, plan.kernel_bytes);
  if (schedule.pipeline == Pipeline::full_decode) {
    const DenseView weights{reinterpret_cast<const Bf16*>(scratch.data()), info.out_features, info.in_features};
    return run_cublas(weights, complete, staging, workspace, queue);
  }

  Schedule launch = schedule;
  if (schedule.pipeline != Pipeline::direct) {
    sections.layout = multiplied_layout(info.layout, schedule.pipeline);
    sections.codes = scratch.data();
    launch.pdl = false;  // The previous kernel may be the one that writes the scratch.
  }
  run_fused(info, sections, complete, {}, launch, staging, workspace, queue);
}

void multiply(const PackedView& matrix, const Product& product, const Schedule& schedule,
              std::span<std::byte> workspace, const Queue& queue) {
  std::span<std::byte> scratch;
  if (queue.device.is_cuda() && product.tokens != 0 && schedule.pipeline != Pipeline::direct) {
    check_memory(workspace, workspace_bytes(matrix.info, product, schedule, queue.device), "workspace");
    scratch = workspace.first(scratch_bytes(matrix.info, schedule.pipeline));
    prepare(matrix, schedule.pipeline, scratch, queue);
  }
  multiply_prepared(matrix, scratch, product, schedule, workspace.subspan(scratch.size()), queue);
}

void multiply_grouped(const PackedView& experts, std::span<const std::int32_t> token_ends, const Product& product,
                      const Queue& queue) {
  multiply_routed(experts, {token_ends}, product, queue);
}

void multiply_routed(const PackedView& experts, const Routing& routing, const Product& product, const Queue& queue) {
  const MatrixInfo& info = experts.info;
  const std::int64_t count = std::ssize(routing.token_ends);
  if (count == 0 || info.out_features % count != 0) {
    throw Error(fmt::format("{} rows do not divide among {} experts", info.out_features, count));
  }
  // One token of y may still come from any of x's.
  const std::int64_t source_tokens = routing.sources != nullptr ? routing.source_tokens : product.tokens;
  const Product complete = checked(info, info.out_features / count, product, source_tokens);
  if (complete.tokens == 0) return;
  if (source_tokens < 1 || source_tokens > kMostRoutedValues / complete.x_stride) {
    throw Error(fmt::format("experts cannot take their input from {} tokens that are {} values apart", source_tokens,
                            complete.x_stride));
  }
  const layout::Sections sections = layout::sections_of(experts);
  if (!queue.device.is_cuda()) return run_routed_on_cpu(sections, routing, complete, queue);

  if (!is_vector_aligned({.x = complete.x, .tokens = source_tokens, .x_stride = complete.x_stride})) {
    throw Error("a grouped product needs every token of x on a 16-byte boundary");
  }
  const cuda::Groups groups{.token_ends = routing.token_ends.data(),
                            .sources = routing.sources,
                            .source_tokens = static_cast<int>(source_tokens),
                            .count = static_cast<int>(count),
                            .is_settled = routing.is_settled};
  const Schedule schedule = grouped_schedule(info, complete.tokens, groups.count, scheduled_gpu(queue.device));
  run_fused(info, sections, complete, groups, schedule, nullptr, {}, queue);
}

}  // namespace welter
