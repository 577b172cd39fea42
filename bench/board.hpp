// What NVML says about a GPU's board: its driver, and the energy that it draws.
#pragma once

#include <optional>
#include <string>

#include "tune/stopwatch.hpp"

namespace welter::bench {

struct Power {
  double watts = 0;         ///< The power of the whole board, including what it draws when idle.
  double microseconds = 0;  ///< The time of one replay, at the clock that the board held under this load.
};

class Board {
 public:
  /// Without a GPU or NVML it still works, and reports nothing.
  explicit Board(Device device);

  [[nodiscard]] const std::string& driver() const { return driver_; }
  [[nodiscard]] bool has_energy_counter() const { return millijoules().has_value(); }

  /// Replays without pause for a window of at least two seconds.
  [[nodiscard]] std::optional<Power> measure(Stopwatch& stopwatch, const Recording& work) const;

 private:
  [[nodiscard]] std::optional<unsigned long long> millijoules() const;
  [[nodiscard]] std::optional<double> watch() const;

  std::string driver_;
  void* handle_ = nullptr;
  int (*read_energy_)(void*, unsigned long long*) = nullptr;
};

}  // namespace welter::bench
