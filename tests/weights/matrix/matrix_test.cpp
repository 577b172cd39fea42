#include <fmt/core.h>
#include <gmock/gmock.h>

#include "support/matrices.hpp"
#include "weights/linear/product.hpp"
#include "weights/matrix/backend.hpp"
#include "weights/matrix/decode.hpp"
#include "weights/schedule/launch_config.hpp"
#include "welter/error.hpp"

namespace welter::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::vector<Bf16> decoded(const PackedView& matrix, const Queue& queue, int multiprocessors = 0) {
  const OnQueue out(std::vector<Bf16>(matrix.info.out_features * matrix.info.in_features, 0xdead), queue);
  decode(matrix, out.data(), queue, multiprocessors);
  return out.download();
}

std::vector<std::byte> bytes_of(const PackedView& matrix, const Queue& queue) {
  std::vector<std::byte> bytes(matrix.info.packed_bytes);
  copy_bytes({matrix.data, bytes.size()}, bytes.data(), queue);
  synchronize(queue);
  return bytes;
}

/// Decodes from the resident low plane and the code plane that a pipeline's first step has written.
std::vector<Bf16> decoded_after(Pipeline pipeline, const PackedView& matrix, const Queue& queue) {
  const Buffer scratch(scratch_bytes(matrix.info, pipeline), queue.device);
  prepare(matrix, pipeline, scratch.span(), queue, 3);
  layout::Sections sections = layout::sections_of(matrix);
  sections.layout = multiplied_layout(matrix.info.layout, pipeline);
  sections.codes = scratch.data();
  const OnQueue out(std::vector<Bf16>(matrix.info.out_features * matrix.info.in_features, 0xdead), queue);
  backend_for(queue.device).decode(sections, out.data(), queue, 0);
  return out.download();
}

class Matrix : public OnEachDevice {
 protected:
  void expect_round_trips(const HostMatrix& source) const {
    for (const Layout layout : kLayouts) {
      SCOPED_TRACE(fmt::format("{}x{} {}", source.out_features, source.in_features, layout_name(layout)));
      const PackedMatrix packed = source.pack(layout, queue);
      EXPECT_EQ(packed.info().layout, layout);
      EXPECT_TRUE(decoded(packed.view(), queue) == source.values);
      if (layout != Layout::huffman) continue;
      EXPECT_TRUE(decoded_after(Pipeline::exponent_decode, packed.view(), queue) == source.values);
      EXPECT_TRUE(decoded_after(Pipeline::palette_transcode, packed.view(), queue) == source.values);
    }
  }
};
WELTER_ON_EACH_DEVICE(Matrix);

TEST_P(Matrix, ReturnsAllPatternsCodedVerbatimAndPatched) {
  const std::vector<HostMatrix> sources = every_pattern();
  for (const HostMatrix& source : sources) expect_round_trips(source);
  for (const Layout layout : {Layout::palette, Layout::huffman}) {
    EXPECT_EQ(sources[0].pack(layout, queue).info().verbatim_tiles, 0);
    EXPECT_EQ(sources[1].pack(layout, queue).info().verbatim_tiles, 8);
    EXPECT_GT(sources[2].pack(layout, queue).info().patches, 50000);
  }
}

TEST_P(Matrix, ReturnsEveryKindOfWeights) {
  for (const std::string_view kind : kWeightKinds) {
    SCOPED_TRACE(kind);
    expect_round_trips(matrix_of(kind, 200, 1096));
  }
}

TEST_P(Matrix, ReturnsShapesAroundTheEdgesOfTiles) {
  for (const int out_features : {1, 15, 64, 65}) {
    for (const int in_features : {1, 63, 64, 65, 128, 129, 193}) {
      expect_round_trips(patchwork(out_features, in_features, out_features + in_features));
    }
  }
}

TEST_P(Matrix, ReturnsRandomPatchworks) {
  std::mt19937 random(7);
  for (int seed = 0; seed < 40; ++seed) {
    const auto out_features = static_cast<std::int64_t>(1 + random() % 200);
    expect_round_trips(patchwork(out_features, static_cast<std::int64_t>(1 + random() % 700), seed));
  }
}

TEST_P(Matrix, ReturnsBlocksOfTheWidestSpanAtEachBase) {
  HostMatrix source{241, 300, {}};
  for (int base = 0; base < 241; ++base) {
    for (int column = 0; column < 300; ++column)
      source.values.push_back((base + column % 16) << 7 | column / 16 % 2 << 15);
  }
  expect_round_trips(source);
  EXPECT_EQ(source.pack(Layout::block, queue).info().verbatim_tiles, 0);
}

TEST_P(Matrix, ReturnsAConstantMatrix) {
  for (const Bf16 value : {0x0000, 0x8000, 0x3f80, 0xffff}) expect_round_trips({70, 200, std::vector(14000, value)});
}

TEST_P(Matrix, ReturnsLanesWithTheShortestAndTheLongestCodesSideBySide) {
  HostMatrix source{2048, 256, std::vector<Bf16>(std::size_t{2048} * 256, 0x3c00)};
  std::mt19937 random(3);
  for (std::size_t index = 0; index < source.values.size(); ++index) {
    if (index / 256 % 16 < 2) source.values[index] = static_cast<Bf16>(0x3800 + random() % 0x600);
  }
  expect_round_trips(source);
}

TEST_P(Matrix, StaysWithinItsSizeOnGaussianWeights) {
  const HostMatrix source = matrix_of("gaussian", 1024, 4096);
  EXPECT_LE(source.pack(Layout::palette, queue).info().bits_per_weight(), 12.05);
  EXPECT_LE(source.pack(Layout::huffman, queue).info().bits_per_weight(), 10.9);
  EXPECT_LE(matrix_of("gaussian", 4096, 4096).pack(Layout::huffman, queue).info().bits_per_weight(), 10.9);
}

/// The published counts for a 17408x5120 gate projection: 348,160 blocks, of which 343,573 pack.
TEST_P(Matrix, TakesThePublishedSizeInBlocks) {
  constexpr std::size_t kRawBlocks = 348160 - 343573;
  constexpr Bf16 kExponentUnit = 0x80;
  HostMatrix source{17408, 5120, std::vector<Bf16>(std::size_t{17408} * 5120, 0x3c55)};
  for (std::size_t block = 0; block < 348160; ++block) {
    const int span = block % 75 == 0 && block / 75 < kRawBlocks ? 16 : 15;
    source.values[256 * block + block % 256] -= span * kExponentUnit;
  }
  const OnQueue weights(source.values, queue);
  const MatrixInfo info = measure({weights.data(), 17408, 5120}, Layout::block, queue);
  EXPECT_EQ(info.packed_bytes, 136369536);
  EXPECT_NEAR(info.bits_per_weight(), 12.2402, 0.00005);
}

TEST_P(Matrix, IsDenseOnlyWhenItWouldNotShrink) {
  for (const Layout layout : {Layout::palette, Layout::huffman}) {
    const auto chosen = [&](std::string_view kind) {
      return matrix_of(kind, 128, 512).pack(layout, queue, LayoutPolicy::dense_unless_gain).info();
    };
    EXPECT_EQ(chosen("outliers").layout, layout);
    EXPECT_EQ(chosen("noise").layout, Layout::dense);
    EXPECT_EQ(chosen("noise").bits_per_weight(), 16);
  }
}

TEST_P(Matrix, MeasuresWhatEncodingGives) {
  const HostMatrix source = patchwork(100, 300, 1);
  const OnQueue weights(source.values, queue);
  for (const Layout layout : kLayouts) {
    EXPECT_EQ(measure({weights.data(), 100, 300}, layout, queue), source.pack(layout, queue).info());
  }
}

TEST_P(Matrix, GathersRowsInAnyOrder) {
  const HostMatrix source = patchwork(131, 333, 2);
  const std::vector<std::int64_t> rows{130, 0, 65, 65, 64, 17};
  std::vector<Bf16> expected;
  for (const std::int64_t row : rows) std::copy_n(source.values.begin() + row * 333, 333, std::back_inserter(expected));
  for (const Layout layout : kLayouts) {
    const PackedMatrix packed = source.pack(layout, queue);
    const OnQueue indices(rows, queue);
    const OnQueue out(std::vector<Bf16>(expected.size()), queue);
    gather_rows(packed.view(), indices.span(), out.data(), queue);
    EXPECT_TRUE(out.download() == expected) << layout_name(layout);
  }
}

TEST_P(Matrix, DoesNotGatherRowsThatDoNotExist) {
  const PackedMatrix packed = matrix_of("gaussian", 10, 20).pack(Layout::palette, queue);
  const OnQueue<std::int64_t> indices({10, -1}, queue);
  const OnQueue out(std::vector<Bf16>(40), queue);
  const auto gather = [&] { gather_rows(packed.view(), indices.span(), out.data(), queue); };
  if (queue.device.is_cuda()) {
    gather();
    EXPECT_THAT(out.download(), ::testing::Each(0x7fc0));
  } else {
    EXPECT_THAT(gather, ThrowsMessage<Error>(HasSubstr("row 10 is out of range")));
  }
}

TEST_P(Matrix, RefusesSidesPastTheLimitsBeforeReadingThem) {
  for (const DenseView weights : {DenseView{nullptr, 0, 8}, DenseView{nullptr, 8, (1 << 24) + 1}}) {
    EXPECT_THAT([&] { measure(weights, Layout::palette, queue); }, ThrowsMessage<Error>(HasSubstr("each side")));
  }
}

TEST(Encoding, GivesTheSameBytesOnAnyNumberOfThreads) {
  const HostMatrix source = patchwork(300, 700, 3);
  const auto bytes = [&](int threads) {
    return bytes_of(source.pack(Layout::huffman, {Device::cpu(), nullptr, threads}).view(), {});
  };
  EXPECT_TRUE(bytes(1) == bytes(3));
}

TEST(Encoding, NamesAGpuThatDoesNotExist) {
  EXPECT_THAT(
      [] {
        measure({nullptr, 8, 8}, Layout::palette, {Device::cuda(99)});
      },
      ThrowsMessage<Error>(HasSubstr(built_with_cuda() ? "no CUDA device 99" : "CPU-only")));
}

using GpuEncoding = GpuTest;

TEST_F(GpuEncoding, GivesTheCpusBytesAndEachDecodesTheOthers) {
  for (const Layout layout : kLayouts) {
    const HostMatrix source = patchwork(1000, 1001, 4);
    const PackedMatrix by_cpu = source.pack(layout, {});
    const PackedMatrix by_gpu = source.pack(layout, queue);
    const std::vector<std::byte> gpu_bytes = bytes_of(by_gpu.view(), queue);
    EXPECT_EQ(by_gpu.info(), by_cpu.info());
    EXPECT_TRUE(gpu_bytes == bytes_of(by_cpu.view(), {})) << layout_name(layout);
    EXPECT_TRUE(decoded({by_gpu.info(), gpu_bytes.data()}, {}) == source.values);
    const OnQueue uploaded(bytes_of(by_cpu.view(), {}), queue);
    EXPECT_TRUE(decoded({by_cpu.info(), uploaded.data()}, queue, 2) == source.values);
  }
}

}  // namespace
}  // namespace welter::testing
