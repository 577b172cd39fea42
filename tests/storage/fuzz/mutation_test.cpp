// A short, seeded run of each fuzz target, which needs no libFuzzer.
#include <gtest/gtest.h>

#include "storage/fuzz/targets.hpp"
#include "welter/error.hpp"

namespace welter::testing {
namespace {

void mutate(ByteVector& input, std::mt19937_64& random) {
  if (input.empty()) return;
  // Short distances are as likely as long ones, since fields come first.
  const auto at =
      input.begin() + static_cast<std::ptrdiff_t>(random() % std::min<std::size_t>(input.size(), 8U << random() % 12));
  switch (random() % 8) {
    case 0:
      input.erase(at, input.end());
      break;
    case 1:
      input.erase(at);
      break;
    case 2:
      input.insert(at, static_cast<std::byte>(random()));
      break;
    case 3:
      *at = random() % 2 == 0 ? std::byte{0} : std::byte{0xff};
      break;
    case 4:
      *at = input[random() % input.size()];
      break;
    default:
      *at ^= static_cast<std::byte>(1 << random() % 8);
  }
}

class Mutations : public ::testing::TestWithParam<std::size_t> {};

TEST_P(Mutations, AreAcceptedOrRefusedWithAnError) {
  const FuzzTarget& target = fuzz_targets()[GetParam()];
  const std::vector<ByteVector> seeds = target.seeds();
  for (const ByteVector& seed : seeds) target.run(seed);
  std::mt19937_64 random(GetParam());
  int refused = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    SCOPED_TRACE(trial);
    ByteVector input = seeds[random() % seeds.size()];
    for (int left = trial % 3; left >= 0; --left) mutate(input, random);
    try {
      target.run(input);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

INSTANTIATE_TEST_SUITE_P(Of, Mutations, ::testing::Range<std::size_t>(0, fuzz_targets().size()),
                         [](const auto& test) { return std::string(fuzz_targets()[test.param].name); });

}  // namespace
}  // namespace welter::testing
