#include "weights/linear/product.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "weights/cpu/product.hpp"
#include "weights/cuda/backend.hpp"
#include "weights/cuda/sm90/widths.hpp"
#include "weights/linear/cublas.hpp"
#include "weights/matrix/backend.hpp"
#include "weights/matrix/decode.hpp"
#include "weights/schedule/rule.hpp"

namespace welter {
namespace {

constexpr std::int64_t kMaxTokens = 1 << 30;
// The kernel addresses x with a 32-bit index of 16-byte vectors.
constexpr std::int64_t kMostRoutedValues = std::int64_t{1} << 34;
constexpr std::int64_t kVectorValues = 16 / sizeof(Bf16);

void check_tokens(std::int64_t tokens) {
  if (tokens < 0 || tokens > kMaxTokens) {
    throw Error(fmt::format("a product takes from 0 to {} tokens, not {}", kMaxTokens, tokens));
  }
}

/// Returns the product with its strides filled in. `rows` is the height of one group.
Product checked(const MatrixInfo& matrix, std::int64_t rows, Product product, std::int64_t source_tokens = 0) {
  check_tokens(product.tokens);
  if (is_gated(product.epilogue) && rows % 2 != 0) {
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

/// Returns a value that is never 0, and that the workspace already holds only with a chance of 2⁻⁶³.
std::uint64_t new_nonce() {
  thread_local std::mt19937_64 random(std::random_device{}());
  return random() | 1;
}

bool has_following_kernel(Layout multiplied, const Schedule& schedule) {
  return schedule.kernel == Kernel::wgmma && cuda::has_following_kernel(multiplied);
}

/// `product` has its strides filled in, and every token of its x starts on a 16-byte boundary.
void run_fused(const layout::Sections& matrix, const Product& product, const cuda::Groups& groups,
               const Schedule& schedule, const LaunchConfig& config, std::span<std::byte> workspace, const Queue& queue,
               const float* scales = nullptr) {
  cuda::GemmArguments arguments{.matrix = matrix,
                                .x = product.x,
                                .x_stride = round_up(product.x_stride, kVectorValues),
                                .tokens = static_cast<int>(product.tokens),
                                .output = {product.y, product.y_stride, product.bias, product.epilogue},
                                .groups = groups,
                                .partition = config.partition,
                                .shared = config.shared,
                                .partials = reinterpret_cast<float*>(workspace.data()),
                                .scales = scales};
  if (config.flag_bytes > 0) {
    arguments.flags = reinterpret_cast<std::uint64_t*>(workspace.data() + config.partial_bytes);
    arguments.nonce = new_nonce();
  }
  generation_of(schedule.kernel).launch(arguments, schedule, queue);
}

/// Copies x to `staging`, with every token on a 16-byte boundary, and returns the product that reads it from there.
Product with_aligned_input(const Product& product, std::int64_t in_features, Bf16* staging, const Queue& queue) {
  Product aligned = product;
  aligned.x = staging;
  aligned.x_stride = round_up(in_features, kVectorValues);
  if constexpr (cuda::kBuilt) {
    cuda::copy_rows({product.x, product.x_stride, staging, aligned.x_stride, product.tokens, in_features}, queue);
  }
  return aligned;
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
    const float* scales = routing.scales != nullptr ? routing.scales + first_token : nullptr;
    cpu::multiply(experts, expert * rows, rows, part, queue, cpu::best_kernels(), scales);
  }
}

}  // namespace

ScheduledProduct::ScheduledProduct(const MatrixInfo& matrix, std::int64_t tokens, const Schedule& schedule,
                                   Device device)
    : matrix_(matrix), schedule_(schedule), runs_on_gpu_(device.is_cuda() && tokens != 0) {
  check_tokens(tokens);
  if (!runs_on_gpu_) return;
  scratch_bytes_ = scratch_bytes(matrix, schedule.pipeline);
  if (schedule.pipeline == Pipeline::full_decode) {
    kernel_bytes_ = kCublasWorkspaceBytes;
    return;
  }
  if (const Objection objection = objection_to(matrix, schedule, scheduled_gpu(device))) {
    throw Error(fmt::format("cannot run \"{}\": {}", describe(schedule, matrix.layout), *objection));
  }
  config_ = configure_launch(matrix, tokens, 0, schedule);
  kernel_bytes_ = config_.workspace_bytes();
}

// A workspace holds the scratch, then the staging buffers for x and for y, and then what the kernel itself needs.

/// A fused kernel stages an input that its vector loads could not read.
std::size_t ScheduledProduct::staged_x_bytes(const Product& complete) const {
  if (schedule_.pipeline == Pipeline::full_decode || is_vector_aligned(complete)) return 0;
  return round_up(complete.tokens * round_up(matrix_.in_features, kVectorValues) * sizeof(Bf16), kWorkspaceAlignment);
}

/// Gates and ups are staged for a separate pass if the kernel that multiplies lacks this SwiGLU, as cuBLAS does.
std::size_t ScheduledProduct::staged_y_bytes(const Product& complete) const {
  const bool is_separate =
      schedule_.pipeline == Pipeline::full_decode
          ? is_gated(complete.epilogue)
          : cuda::follows_engine(complete.epilogue) &&
                !has_following_kernel(multiplied_layout(matrix_.layout, schedule_.pipeline), schedule_);
  return is_separate ? round_up(complete.tokens * matrix_.out_features * sizeof(Bf16), kWorkspaceAlignment) : 0;
}

std::size_t ScheduledProduct::workspace_bytes(const Product& product) const {
  return scratch_bytes_ + prepared_workspace_bytes(product);
}

std::size_t ScheduledProduct::prepared_workspace_bytes(const Product& product) const {
  if (!runs_on_gpu_) return 0;
  const Product complete = checked(matrix_, matrix_.out_features, product);
  return staged_x_bytes(complete) + staged_y_bytes(complete) + kernel_bytes_;
}

void ScheduledProduct::multiply(const std::byte* packed, const Product& product, std::span<std::byte> workspace,
                                const Queue& queue) const {
  if (scratch_bytes_ > 0) {
    check_memory(workspace, workspace_bytes(product), "workspace");
    prepare({matrix_, packed}, schedule_.pipeline, workspace, queue);
  }
  multiply_prepared(packed, workspace.first(scratch_bytes_), product, workspace.subspan(scratch_bytes_), queue);
}

void ScheduledProduct::multiply_prepared(const std::byte* packed, std::span<const std::byte> scratch,
                                         const Product& product, std::span<std::byte> workspace,
                                         const Queue& queue) const {
  const Product complete = checked(matrix_, matrix_.out_features, product);
  if (complete.tokens == 0) return;
  layout::Sections sections = layout::sections_of({matrix_, packed});
  const int rows = sections.geometry.out_features;
  if (!runs_on_gpu_) return cpu::multiply(sections, 0, rows, complete, queue);

  const std::size_t x_bytes = staged_x_bytes(complete);
  const std::size_t y_bytes = staged_y_bytes(complete);
  check_memory(scratch, scratch_bytes_, "scratch");
  check_memory(workspace, x_bytes + y_bytes + kernel_bytes_, "workspace");
  auto* staged_x = reinterpret_cast<Bf16*>(workspace.data());
  auto* staged_y = reinterpret_cast<Bf16*>(workspace.data() + x_bytes);
  workspace = workspace.subspan(x_bytes + y_bytes, kernel_bytes_);
  Product first =
      y_bytes > 0 ? Product{complete.x, staged_y, complete.tokens, complete.bias, complete.x_stride, rows} : complete;
  if (x_bytes > 0) first = with_aligned_input(first, matrix_.in_features, staged_x, queue);

  if (schedule_.pipeline == Pipeline::full_decode) {
    const DenseView weights{reinterpret_cast<const Bf16*>(scratch.data()), rows, matrix_.in_features};
    if constexpr (cuda::kBuilt) cublas_multiply(weights, first, workspace, queue);
  } else {
    Schedule launch = schedule_;
    if (schedule_.pipeline != Pipeline::direct) {
      sections.layout = multiplied_layout(matrix_.layout, schedule_.pipeline);
      sections.codes = scratch.data();
      launch.pdl = false;  // The previous kernel may be the one that writes the scratch.
    }
    run_fused(sections, first, {.rows = rows}, launch, config_, workspace, queue);
  }
  if constexpr (cuda::kBuilt) {
    const cuda::RowMap gating{staged_y, rows, complete.y, complete.y_stride, complete.tokens, rows / 2};
    if (y_bytes > 0) cuda::apply_swiglu(complete.epilogue, gating, queue);
  }
}

std::size_t workspace_bytes(const MatrixInfo& matrix, const Product& product, const Schedule& schedule, Device device) {
  return ScheduledProduct(matrix, product.tokens, schedule, device).workspace_bytes(product);
}

void multiply(const PackedView& matrix, const Product& product, const Schedule& schedule,
              std::span<std::byte> workspace, const Queue& queue) {
  ScheduledProduct(matrix.info, product.tokens, schedule, queue.device)
      .multiply(matrix.data, product, workspace, queue);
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

void multiply_routed(const PackedView& experts, const Routing& routing, const Product& product, const Queue& queue,
                     const std::optional<Schedule>& given) {
  const MatrixInfo& info = experts.info;
  const std::int64_t count = std::ssize(routing.token_ends);
  if (count == 0 || info.out_features % count != 0) {
    throw Error(fmt::format("{} rows do not divide among {} experts", info.out_features, count));
  }
  // Even a product of one token needs the stride of x, since it may gather any token of x.
  const std::int64_t source_tokens = routing.sources != nullptr ? routing.source_tokens : product.tokens;
  const Product complete = checked(info, info.out_features / count, product, source_tokens);
  if (complete.tokens == 0) return;
  if (source_tokens < 1 || source_tokens > kMostRoutedValues / complete.x_stride) {
    throw Error(fmt::format("experts cannot take their input from {} tokens that are {} values apart", source_tokens,
                            complete.x_stride));
  }
  if (routing.scales != nullptr && (!routing.is_unsplit || is_gated(complete.epilogue))) {
    throw Error("only an unsplit grouped product without SwiGLU takes scales");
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
                            .rows = static_cast<int>(info.out_features / count),
                            .is_settled = routing.is_settled};
  const GpuProperties& gpu = scheduled_gpu(queue.device);
  const GemmProblem problem{info, complete.tokens, gpu, groups.count, routing.is_unsplit ? 1 : 0};
  const Schedule schedule = given ? *given : best_grouped_schedule(problem, generation_of(gpu));
  if ((routing.scales != nullptr || cuda::follows_engine(complete.epilogue)) &&
      !has_following_kernel(info.layout, schedule)) {
    throw Error("on a GPU, only `palette` experts on Hopper take scales, swiglu_eager or swiglu_compiled");
  }
  const LaunchConfig config = configure_launch(info, complete.tokens, groups.count, schedule);
  run_fused(sections, complete, groups, schedule, config, {}, queue, routing.scales);
}

}  // namespace welter
