// Threads, progress and cancellation for a long call, such as packing a model.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "welter/error.hpp"

#pragma GCC visibility push(default)
namespace welter {

/// Thrown when `CallOptions::progress` asks to stop.
class Cancelled : public Error {
 public:
  Cancelled() : Error("cancelled") {}
};

/// How a long call runs. Callbacks may be empty, and run on the calling thread, so they may also throw.
struct CallOptions {
  int threads = 0;  ///< 0 is OpenMP's default. The output is the same for any count.
  /// Called every few megabytes with counts of original bytes. Returning false cancels the call.
  std::function<bool(std::uint64_t done_bytes, std::uint64_t total_bytes)> progress{};
  /// Called as each of the report's warnings arises.
  std::function<void(const std::string& message)> warn{};
};

}  // namespace welter
#pragma GCC visibility pop
