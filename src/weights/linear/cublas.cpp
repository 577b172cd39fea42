#include "weights/linear/cublas.hpp"

#include <cublasLt.h>
#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <compare>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <type_traits>

#include "base/cuda/runtime.hpp"
#include "welter/error.hpp"

namespace welter {
namespace {

constexpr int kSuggestions = 8;
constexpr std::uint32_t kWidestAlignment = 256;

/// CUDA 12's and 13's have the same interface. One that is loaded already is PyTorch's, so it comes first.
void* open_library() {
  const std::string name = fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR);
  const std::string other = fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR == 12 ? 13 : 12);
  const std::string folder = "/usr/local/cuda/lib64/";
  for (const int mode : {RTLD_NOLOAD, RTLD_LOCAL}) {
    for (const std::string& path : {name, folder + name, other, folder + other}) {
      if (void* library = dlopen(path.c_str(), RTLD_LAZY | mode)) return library;
    }
  }
  throw Error(fmt::format("{} was not found: install cuBLAS, or add its folder to LD_LIBRARY_PATH", name));
}

void* find_symbol(const char* name) {
  static void* const library = open_library();
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) throw Error(fmt::format("the installed cuBLASLt has no function {}", name));
  return symbol;
}

// The named function of the library, with the type that its header declares.
#define WELTER_CUBLAS(function)                                                                  \
  ([] {                                                                                          \
    static const auto address = reinterpret_cast<decltype(&(function))>(find_symbol(#function)); \
    return address;                                                                              \
  }())

void check(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error(fmt::format("cuBLAS failed while {}: {}", doing, WELTER_CUBLAS(cublasLtGetStatusString)(status)));
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

/// `device` must be current. Handles are never destroyed, since at exit the driver may be gone before them.
cublasLtHandle_t handle_of(Device device) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const auto create = WELTER_CUBLAS(cublasLtCreate);
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[device.cuda_index];
  if (handle == nullptr) {
    // The first product may arrive during a graph capture, whose strict modes forbid what set-up does.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cuda::check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing graph capture");
    const cublasStatus_t status = create(&handle);
    cuda::check(cudaThreadExchangeStreamCaptureMode(&mode), "restoring graph capture");
    check(status, "starting");
  }
  return handle;
}

std::uint32_t alignment_of(const void* pointer) {
  return 1U << std::countr_zero(reinterpret_cast<std::uintptr_t>(pointer) | kWidestAlignment);
}

/// Everything that the choice of algorithm depends on.
struct Problem {
  Problem(const DenseView& weights, const Product& product, std::size_t workspace, Device device)
      : cuda_index(device.cuda_index),
        out_features(weights.out_features),
        in_features(weights.in_features),
        tokens(product.tokens),
        x_stride(product.x_stride != 0 ? product.x_stride : in_features),
        y_stride(product.y_stride != 0 ? product.y_stride : out_features),
        has_bias(product.bias != nullptr),
        weight_alignment(alignment_of(weights.data)),
        x_alignment(alignment_of(product.x)),
        // cuBLAS reads the bias as widely as it writes y.
        y_alignment(std::min(alignment_of(product.y), alignment_of(product.bias))),
        workspace_bytes(std::min(workspace, kCublasWorkspaceBytes)) {}

  auto operator<=>(const Problem&) const = default;  // NOLINT(modernize-use-nullptr): it compares with 0 inside.

  int cuda_index;
  std::int64_t out_features;
  std::int64_t in_features;
  std::int64_t tokens;
  std::int64_t x_stride;
  std::int64_t y_stride;
  bool has_bias;
  std::uint32_t weight_alignment;
  std::uint32_t x_alignment;
  std::uint32_t y_alignment;
  std::uint64_t workspace_bytes;
};

Owned<cublasLtMatrixLayout_t> describe_matrix(std::int64_t rows, std::int64_t columns, std::int64_t stride) {
  cublasLtMatrixLayout_t layout = nullptr;
  check(WELTER_CUBLAS(cublasLtMatrixLayoutCreate)(&layout, CUDA_R_16BF, rows, columns, stride), "describing a matrix");
  return {layout, WELTER_CUBLAS(cublasLtMatrixLayoutDestroy)};
}

Owned<cublasLtMatmulDesc_t> describe_operation(const Bf16* bias) {
  cublasLtMatmulDesc_t created = nullptr;
  check(WELTER_CUBLAS(cublasLtMatmulDescCreate)(&created, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a product");
  Owned<cublasLtMatmulDesc_t> operation(created, WELTER_CUBLAS(cublasLtMatmulDescDestroy));
  const auto set = [&]<class T>(cublasLtMatmulDescAttributes_t attribute, T value) {
    check(WELTER_CUBLAS(cublasLtMatmulDescSetAttribute)(created, attribute, &value, sizeof(T)), "describing a product");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (bias != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }
  return operation;
}

/// cuBLAS is column-major, so it sees each of our matrices transposed, and computes yᵀ = (Wᵀ)ᵀ xᵀ.
struct Descriptors {
  Descriptors(const Problem& problem, const Bf16* bias)
      : operation(describe_operation(bias)),
        weights(describe_matrix(problem.in_features, problem.out_features, problem.in_features)),
        x(describe_matrix(problem.in_features, problem.tokens, problem.x_stride)),
        y(describe_matrix(problem.out_features, problem.tokens, problem.y_stride)) {}

  Owned<cublasLtMatmulDesc_t> operation;
  Owned<cublasLtMatrixLayout_t> weights;
  Owned<cublasLtMatrixLayout_t> x;
  Owned<cublasLtMatrixLayout_t> y;
};

std::vector<CublasAlgorithm> suggest(const Problem& problem, const Bf16* bias, cublasLtReductionScheme_t reductions,
                                     int count) {
  cublasLtMatmulPreference_t created = nullptr;
  check(WELTER_CUBLAS(cublasLtMatmulPreferenceCreate)(&created), "stating preferences");
  const Owned<cublasLtMatmulPreference_t> preference(created, WELTER_CUBLAS(cublasLtMatmulPreferenceDestroy));
  const auto set = [&]<class T>(cublasLtMatmulPreferenceAttributes_t attribute, T value) {
    check(WELTER_CUBLAS(cublasLtMatmulPreferenceSetAttribute)(created, attribute, &value, sizeof(T)),
          "stating preferences");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, problem.workspace_bytes);
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, static_cast<std::uint32_t>(reductions));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.weight_alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.x_alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.y_alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.y_alignment);

  const Descriptors described(problem, bias);
  std::vector<cublasLtMatmulHeuristicResult_t> results(count);
  int found = 0;
  check(WELTER_CUBLAS(cublasLtMatmulAlgoGetHeuristic)(
            handle_of(Device::cuda(problem.cuda_index)), described.operation.get(), described.weights.get(),
            described.x.get(), described.y.get(), described.y.get(), preference.get(), count, results.data(), &found),
        "choosing an algorithm");
  std::vector<CublasAlgorithm> algorithms;
  for (const auto& result : std::span(results).first(found)) {
    if (result.state == CUBLAS_STATUS_SUCCESS) algorithms.push_back(std::bit_cast<CublasAlgorithm>(result.algo));
  }
  if (algorithms.empty()) {
    throw Error(fmt::format("cuBLAS has no algorithm for {} tokens times a {}x{} matrix", problem.tokens,
                            problem.out_features, problem.in_features));
  }
  return algorithms;
}

CublasAlgorithm favourite(const Problem& problem, const Bf16* bias) {
  static std::mutex mutex;
  static std::map<Problem, CublasAlgorithm> chosen;
  const std::scoped_lock lock(mutex);
  auto entry = chosen.find(problem);
  if (entry == chosen.end()) {
    entry = chosen.emplace(problem, suggest(problem, bias, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 1).front()).first;
  }
  return entry->second;
}

}  // namespace

void cublas_multiply(const DenseView& weights, const Product& product, std::span<std::byte> workspace,
                     const Queue& queue) {
  if (product.tokens == 0) return;
  const cuda::DeviceGuard guard(queue.device);
  const Problem problem(weights, product, workspace.size(), queue.device);
  cublas_multiply(weights, product, favourite(problem, product.bias), workspace, queue);
}

std::vector<CublasAlgorithm> cublas_algorithms(const DenseView& weights, const Product& product,
                                               std::size_t workspace_bytes, Device device) {
  const cuda::DeviceGuard guard(device);
  return suggest(Problem(weights, product, workspace_bytes, device), product.bias, CUBLASLT_REDUCTION_SCHEME_MASK,
                 kSuggestions);
}

void cublas_multiply(const DenseView& weights, const Product& product, const CublasAlgorithm& algorithm,
                     std::span<std::byte> workspace, const Queue& queue) {
  if (product.epilogue != Epilogue::none) throw Error("cuBLAS products have no epilogue");
  const cuda::DeviceGuard guard(queue.device);
  const Problem problem(weights, product, workspace.size(), queue.device);
  const Descriptors described(problem, product.bias);
  const auto chosen = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm);
  const float one = 1;
  const float zero = 0;
  check(WELTER_CUBLAS(cublasLtMatmul)(handle_of(queue.device), described.operation.get(), &one, weights.data,
                                      described.weights.get(), product.x, described.x.get(), &zero, product.y,
                                      described.y.get(), product.y, described.y.get(), &chosen, workspace.data(),
                                      problem.workspace_bytes, cuda::stream_of(queue)),
        "multiplying");
}

std::size_t cublas_version() { return WELTER_CUBLAS(cublasLtGetVersion)(); }

}  // namespace welter
