#include "base/stand_in.hpp"

#include <gmock/gmock.h>

#include "base/host_device.hpp"
#include "support/imagined.hpp"
#include "welter/error.hpp"

namespace welter::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TEST(StandIn, HasTheOlderGpusLimitsAndANameOfItsOwn) {
  const GpuProperties ampere = held_to(h100(), "sm_80");
  EXPECT_EQ(ampere.name, "H100 as sm_80");
  EXPECT_EQ(ampere.compute_capability, 80);
  EXPECT_EQ(ampere.shared_bytes_per_block, a100().shared_bytes_per_block);
  EXPECT_EQ(ampere.shared_bytes_per_multiprocessor, a100().shared_bytes_per_multiprocessor);
  EXPECT_EQ(held_to(h100(), "sm_89").shared_bytes_per_block, 99 << 10);
  EXPECT_EQ(held_to(h100(), "").name, "H100");
  EXPECT_EQ(held_to(a100(), "sm_80").name, "A100");
}

TEST(StandIn, IsRefusedWhereTheGpuFallsShort) {
  EXPECT_THAT([] { held_to(h100(), "ada\n"); }, ThrowsMessage<Error>(HasSubstr("must be sm_80, sm_86 or sm_89")));
  EXPECT_THAT([] { held_to(a100(), "sm_89"); }, ThrowsMessage<Error>(HasSubstr("A100 is an sm_80 GPU")));
  EXPECT_THAT([] { held_to(rtx5090(), "sm_80"); }, ThrowsMessage<Error>(HasSubstr("100 KB of shared memory")));
  EXPECT_THAT([] { stand_in_shared_bytes(h100(), held_to(h100(), "sm_89"), (99 << 10) + 1); },
              ThrowsMessage<Error>(HasSubstr("H100 as sm_89 has 101376")));
}

TEST(StandIn, FitsAsManyBlocksOnAnSmAsTheOlderGpu) {
  const auto blocks = [](const GpuProperties& gpu, int bytes) {
    return std::min(gpu.shared_bytes_per_multiprocessor / round_up(bytes + kReservedSharedBytes, 128), 32);
  };
  for (const char* isa : {"", "sm_80", "sm_89"}) {
    const GpuProperties held = held_to(h100(), isa);
    for (int bytes = 1; bytes <= held.shared_bytes_per_block; bytes += 61) {
      const int asked = stand_in_shared_bytes(h100(), held, bytes);
      ASSERT_EQ(blocks(h100(), asked), blocks(held, bytes)) << isa << " " << bytes;
      ASSERT_TRUE(*isa == 0 ? asked == bytes : asked >= bytes);
    }
  }
}

}  // namespace
}  // namespace welter::testing
