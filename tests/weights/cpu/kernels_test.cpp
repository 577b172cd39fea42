#include "weights/cpu/product.hpp"

#include <gtest/gtest.h>

#include "support/matrices.hpp"
#include "support/reference.hpp"
#include "weights/matrix/decode.hpp"

namespace welter::testing {
namespace {

constexpr Bf16 kOne = 0x3f80;

/// A patchwork with a band that is sure to be verbatim, and every weight below 2, so that no sum overflows.
HostMatrix finite_patchwork(std::int64_t out_features, std::int64_t in_features, std::uint64_t seed) {
  HostMatrix matrix = patchwork(out_features, in_features, seed);
  std::ranges::copy(synthetic_weights("noise", 20, in_features, seed), matrix.values.begin() + 20 * in_features);
  for (Bf16& weight : matrix.values) weight &= 0xbfff;
  return matrix;
}

std::vector<Bf16> product_of(const PackedMatrix& matrix, std::span<const Bf16> x, const cpu::Kernels& kernel,
                             int threads = 1) {
  const MatrixInfo& info = matrix.info();
  const std::int64_t tokens = std::ssize(x) / info.in_features;
  std::vector<Bf16> y(tokens * info.out_features, 0x7fc0);
  cpu::multiply(layout::sections_of(matrix.view()), 0, static_cast<int>(info.out_features),
                {x.data(), y.data(), tokens, nullptr, info.in_features, info.out_features},
                {.device = Device::cpu(), .threads = threads}, kernel);
  return y;
}

class CpuKernel : public ::testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override {
    const std::vector<const cpu::Kernels*> supported = cpu::supported_kernels();
    const auto found = std::ranges::find(supported, GetParam(), &cpu::Kernels::name);
    if (found == supported.end()) GTEST_SKIP() << "this processor has no " << GetParam();
    kernel_ = **found;
  }

  cpu::Kernels kernel_{};
};

INSTANTIATE_TEST_SUITE_P(Each, CpuKernel, ::testing::Values("avx512", "avx2", "neon", "portable"),
                         [](const auto& each) { return std::string(each.param); });

// Rows are gathered by the decoder that the GPU's kernels run, so this holds that one and the vectors' to the same
// bits.
TEST_P(CpuKernel, VectorsAndTheTileDecoderBothReturnEveryBit) {
  std::vector<HostMatrix> matrices = every_pattern();
  for (const std::string_view kind : kWeightKinds) matrices.push_back(matrix_of(kind, 67, 449));
  for (int seed = 1; seed <= 8; ++seed) matrices.push_back(patchwork(seed * 31, seed * 57, seed));
  for (const HostMatrix& matrix : matrices) {
    std::vector<std::int64_t> rows(matrix.out_features);
    std::iota(rows.begin(), rows.end(), 0);
    for (const Layout layout : kLayouts) {
      const PackedMatrix packed = matrix.pack(layout, {});
      const layout::Sections sections = layout::sections_of(packed.view());
      std::vector<Bf16> decoded(matrix.values.size());
      kernel_.decode({&sections, 0, sections.geometry.row_tiles()}, decoded.data());
      ASSERT_TRUE(decoded == matrix.values) << layout_name(layout) << ", " << matrix.out_features << " rows";
      std::vector<Bf16> gathered(matrix.values.size());
      gather_rows(packed.view(), rows, gathered.data(), {});
      ASSERT_TRUE(gathered == matrix.values) << layout_name(layout) << ", " << matrix.out_features << " rows";
    }
  }
}

TEST_P(CpuKernel, IdentityColumnsReturnEveryWeightOfCodedPatchedAndVerbatimStrips) {
  constexpr std::int64_t kRows = 130;
  constexpr std::int64_t kColumns = 321;
  std::vector<Bf16> identity(kColumns * kColumns);
  for (std::int64_t column = 0; column < kColumns; ++column) identity[column * kColumns + column] = kOne;
  for (const std::uint64_t seed : {1, 2}) {
    const HostMatrix matrix = finite_patchwork(kRows, kColumns, seed);
    for (const Layout layout : kLayouts) {
      const PackedMatrix packed = matrix.pack(layout, {});
      if (layout != Layout::dense) {
        ASSERT_EQ(packed.info().patches > 0, layout != Layout::block);
        ASSERT_GT(packed.info().verbatim_tiles, 0);
      }
      const std::vector<Bf16> y = product_of(packed, identity, kernel_);
      for (std::int64_t index = 0; index < kRows * kColumns; ++index) {
        ASSERT_EQ(to_float(y[index % kColumns * kRows + index / kColumns]), to_float(matrix.values[index]))
            << layout_name(layout) << ", weight " << index;
      }
    }
  }
}

TEST_P(CpuKernel, RaggedShapesAndEveryGroupOfTokensAgreeWithFloat64) {
  for (const auto& [rows, columns, tokens] :
       {std::array{1, 1, 1}, {63, 64, 2}, {65, 65, 7}, {64, 129, 15}, {3, 193, 67}}) {
    const HostMatrix matrix = matrix_of("heavy", rows, columns);
    const std::vector<Bf16> x = synthetic_weights("gaussian", tokens, columns, 2);
    std::vector<Expected> expected(tokens * rows);
    for (int index = 0; index < tokens * rows; ++index) {
      expected[index] = expected_output(matrix, index % rows, &x[index / rows * columns], 0, false);
    }
    for (const Layout layout : kLayouts) {
      EXPECT_TRUE(agrees(product_of(matrix.pack(layout, {}), x, kernel_), expected))
          << layout_name(layout) << ", " << rows << "x" << columns;
    }
  }
}

TEST_P(CpuKernel, BitsDependNeitherOnKernelLayoutThreadsNorOtherTokens) {
  constexpr std::int64_t kRows = 900;  // Enough for bands of several tiles.
  constexpr std::int64_t kColumns = 1100;
  for (const std::string_view kind : {"gaussian", "quiet-columns", "outliers", "pruned"}) {
    // The row's two halves cancel exactly, so an output is all rounding error, which any other order would change.
    HostMatrix matrix = matrix_of(kind, kRows, kColumns);
    std::vector<Bf16> x = synthetic_weights("gaussian", 11, kColumns, 2);
    for (std::int64_t column = 0; column < kColumns / 2; ++column) {
      for (std::size_t row = 0; row < matrix.values.size(); row += kColumns) {
        matrix.values[row + kColumns / 2 + column] = matrix.values[row + column] ^ 0x8000;
      }
      for (std::size_t token = 0; token < x.size(); token += kColumns)
        x[token + kColumns / 2 + column] = x[token + column];
    }
    const std::vector<Bf16> first = product_of(matrix.pack(Layout::dense, {}), x, cpu::kPortableKernels);
    ASSERT_GT(std::ranges::count_if(first, [](Bf16 output) { return to_float(output) != 0; }), kRows) << kind;
    for (const Layout layout : kLayouts) {
      const PackedMatrix packed = matrix.pack(layout, {});
      EXPECT_EQ(product_of(packed, x, kernel_, 3), first) << kind << ", " << layout_name(layout);
      EXPECT_EQ(product_of(packed, std::span(x).first(kColumns), kernel_),
                std::vector(first.begin(), first.begin() + kRows));
    }
  }
}

TEST_P(CpuKernel, NanStaysInItsOwnRowAndToken) {
  HostMatrix matrix = matrix_of("gaussian", 4, 70);
  std::vector<Bf16> x = synthetic_weights("gaussian", 2, 70, 2);
  matrix.values[70 + 69] = 0x7fc1;
  x[70] = 0x7fc1;
  for (const Layout layout : kLayouts) {
    const std::vector<Bf16> y = product_of(matrix.pack(layout, {}), x, kernel_);
    for (int index = 0; index < 8; ++index)
      EXPECT_EQ(std::isnan(to_float(y[index])), index == 1 || index >= 4) << index;
  }
}

}  // namespace
}  // namespace welter::testing
