#include <optional>

#include "support/floats.hpp"
#include "support/on_device.hpp"
#include "weights/stored/stored_values.hpp"

namespace welter::testing {
namespace {

using Stored = OnEachDevice;

TEST_P(Stored, PacksValuesOfAnyKindAsTheCpuDoesAndDecodesThem) {
  std::mt19937_64 random(1);
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    const int value_bytes = 1 << seed % 3;
    const std::size_t count = std::array{1 + random() % 511, 8192 + random() % 3, 1 + random() % 80'000}[seed / 3 % 3];
    const ByteVector original = odd_floats(count * value_bytes, value_bytes, seed);
    // The buffers have no slack, so a sanitizer sees any overrun.
    const auto packed_on = [&](const Queue& on) {
      const OnQueue values(original, on);
      const OnQueue decoded(noise(original.size()), on);
      std::optional<OnQueue<std::byte>> packed;
      const auto allocate = [&](std::size_t size) {
        return packed.emplace(noise(size, on.device.is_cuda()), on).data();
      };
      decode_stored(encode_stored(values.span(), value_bytes, allocate, on), decoded.data(), on);
      EXPECT_TRUE(decoded.download() == original) << "seed " << seed;
      return packed ? packed->download() : ByteVector();
    };
    EXPECT_TRUE(packed_on(queue) == packed_on({.device = {}, .threads = 2})) << "seed " << seed;
  }
}

WELTER_ON_EACH_DEVICE(Stored);

}  // namespace
}  // namespace welter::testing
