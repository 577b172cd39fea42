// What stands between this build of Welter and the machine's GPUs.
#pragma once

#include <string>

#pragma GCC visibility push(default)
namespace welter {

/// Versions are as CUDA counts them: 12080 for 12.8.
struct DriverStatus {
  int built_version = 0;   ///< Of the toolkit that built Welter; 0 in a CPU-only build.
  int driver_version = 0;  ///< The newest that the driver supports; 0 if there is no driver, or in a CPU-only build.
  std::string problem{};   ///< Why `gpu_count` is 0, and what to do about it. Empty if it is not.
};

DriverStatus driver_status();

}  // namespace welter
#pragma GCC visibility pop
