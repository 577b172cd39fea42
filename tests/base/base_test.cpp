#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/synthetic.hpp"
#include "welter/error.hpp"
#include "welter/matrix.hpp"

namespace welter {
namespace {

TEST(Buffer, RefusesSizesThatWouldWrapRound) {
  for (const Device device : {Device::cpu(), Device::cuda(0)}) {
    for (const std::size_t less : {0, 1, 254, 255, 256, 4096}) EXPECT_THROW(Buffer(SIZE_MAX - less, device), Error);
  }
}

TEST(Fork, ParentAndChildBothGoOnUsingThreads) {
  const std::vector<Bf16> weights = synthetic_weights("gaussian", 64, 64, 1);
  const auto packs = [&] { return measure({weights.data(), 64, 64}, Layout::huffman, {Device::cpu(), nullptr, 2}); };
  const MatrixInfo before = packs();
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    _exit(packs() == before ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(packs(), before);
}

}  // namespace
}  // namespace welter
