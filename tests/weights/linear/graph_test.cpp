#include "base/cuda/runtime.hpp"
#include "support/matrices.hpp"
#include "weights/linear/product.hpp"

namespace welter::testing {
namespace {

using GpuGraph = GpuTest;
using cuda::check;

constexpr int kSide = 2048;
constexpr int kTokens = 8;

/// Products that each read what the one before wrote, and overwrite what it read.
void multiply_back_and_forth(const PackedView& matrix, Bf16* first, Bf16* second, const Schedule& schedule,
                             const Buffer& workspace, const Queue& queue) {
  for (int pair = 0; pair < 6; ++pair) {
    multiply(matrix, {first, second, kTokens}, schedule, workspace.span(), queue);
    multiply(matrix, {second, first, kTokens}, schedule, workspace.span(), queue);
  }
}

TEST_F(GpuGraph, ReplaysDependentProductsWithPdlAsTheyRunOneByOne) {
  const cuda::DeviceGuard guard(queue.device);
  const cuda::OwnedStream stream = cuda::create_stream(cudaStreamNonBlocking);
  const Queue side{queue.device, stream.get()};
  const PackedMatrix packed = matrix_of("gaussian", kSide, kSide).pack(Layout::huffman, side);
  const std::vector<Bf16> start = synthetic_weights("gaussian", kTokens, kSide, 2);

  const std::vector<Schedule> candidates = candidate_schedules(packed.info(), kTokens, side.device);
  ASSERT_GT(candidates.size(), 1);
  for (Schedule schedule : candidates) {
    const Buffer workspace(workspace_bytes(packed.info(), {.tokens = kTokens}, schedule, side.device), side.device);
    const OnQueue between(start, side);
    const OnQueue plain(start, side);
    const OnQueue replayed(start, side);
    multiply_back_and_forth(packed.view(), plain.data(), between.data(), schedule, workspace, side);

    // A global capture fails on any allocation, any synchronisation, and any use of the default stream.
    schedule.pdl = true;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal), "starting a capture");
    multiply_back_and_forth(packed.view(), replayed.data(), between.data(), schedule, workspace, side);
    check(cudaStreamEndCapture(stream.get(), &graph), "ending a capture");
    ASSERT_TRUE(replayed.download() == start) << "a kernel escaped the capture";
    check(cudaGraphInstantiate(&executable, graph), "instantiating a graph");
    check(cudaGraphLaunch(executable, stream.get()), "replaying a graph");
    EXPECT_TRUE(replayed.download() == plain.download()) << describe(schedule, Layout::huffman);
    cudaGraphExecDestroy(executable);
    cudaGraphDestroy(graph);
  }
}

}  // namespace
}  // namespace welter::testing
