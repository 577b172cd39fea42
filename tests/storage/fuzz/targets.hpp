// Every parser and decoder of stored data, as a function of arbitrary bytes.
#pragma once

#include <string_view>

#include "support/floats.hpp"

namespace welter::testing {

struct FuzzTarget {
  std::string_view name;
  /// Throws `Error` if it refuses the input. Any other exception, or a crash, is a fault. Checksums are put right
  /// first, since they would otherwise stop every input short of the code behind them.
  void (*run)(std::span<const std::byte> input);
  /// Inputs that it accepts.
  std::vector<ByteVector> (*seeds)();
};

std::span<const FuzzTarget> fuzz_targets();

}  // namespace welter::testing
