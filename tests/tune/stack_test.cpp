#include "tune/stack.hpp"

#include <gtest/gtest.h>

#include "support/checkpoints.hpp"

namespace welter::testing {
namespace {

class Stacks : public ::testing::Test {
 protected:
  Stacks() {
    const auto add = [&](const std::string& name, std::uint64_t rows) {
      tensors.push_back({name + ".weight", {"BF16", {rows, 256}}, weights(rows * 256, tensors.size())});
    };
    add("lm_head", 640);
    add("model.embed_tokens", 640);
    for (const std::string layer : {"model.layers.10.", "model.layers.9."}) {
      add(layer + "mlp.down_proj", layer.size() * 64);
      for (const char* name : {"mlp.gate_proj", "mlp.up_proj", "mlp.experts.0.up_proj"}) add(layer + name, 256);
      for (const char* name : {"k_proj", "o_proj", "q_proj", "v_proj"}) add(layer + "self_attn." + name, 128);
    }
    write_file(path, safetensors_of(tensors));
  }

  static std::vector<std::int64_t> heights(const Stack& stack) {
    std::vector<std::int64_t> rows;
    for (const MatrixInfo& matrix : stack.matrices()) rows.push_back(matrix.out_features);
    return rows;
  }

  std::vector<TestTensor> tensors;
  const TemporaryFolder folder;
  const std::filesystem::path path = folder / "model.safetensors";
};

TEST_F(Stacks, HoldMergedProjectionsInTheOrderOfUse) {
  Stack stack(path, {});
  EXPECT_EQ(heights(stack), (std::vector<std::int64_t>{384, 128, 512, 960, 384, 128, 512, 1024, 640}));
  EXPECT_GT(stack.seconds({}, 2), 0);
  EXPECT_EQ(Stack(path, {.device = {}, .merges = false}).matrices().size(), 15);
}

TEST_F(Stacks, AlternateTheRowsOfGateAndUp) {
  const TensorReader reader(path);
  const Buffer merged = read_projection(reader, projections_of(reader.tensors(), true)[7], {}).memory;
  for (const int row : {0, 1, 510, 511}) {
    const auto expected = std::span(tensors[3 + row % 2].data).subspan(row / 2 * 512, 512);
    EXPECT_TRUE(std::ranges::equal(merged.span().subspan(row * 512, 512), expected)) << row;
  }
}

TEST_F(Stacks, FollowABudget) {
  const auto hard_count = [&](double fraction) {
    const auto bytes = static_cast<std::int64_t>(fraction * static_cast<double>(file_size(path)));
    const Stack stack(path, {.device = {}, .memory_bytes = bytes});
    return std::ranges::count(stack.matrices(), Layout::huffman, &MatrixInfo::layout);
  };
  EXPECT_EQ(hard_count(0.9), 0);
  EXPECT_GT(hard_count(0.73), 0);
  EXPECT_THROW(hard_count(0.6), Error);
}

}  // namespace
}  // namespace welter::testing
