// `welter bench`: times products from packed matrices beside their controls, and checks all that it times.
// docs/reference/measuring.md states the method.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cases.hpp"
#include "weights/schedule/schedule.hpp"
#include "welter/linear.hpp"

namespace welter::bench {

struct Options {
  Device device;
  int threads = 0;
  std::vector<Case> cases;
  std::vector<std::int64_t> tokens;
  std::vector<Layout> layouts;             ///< `dense` is always timed too, as a control.
  std::vector<Pipeline> pipelines;         ///< Empty allows all.
  std::vector<Kernel> kernels;             ///< Empty allows all.
  std::vector<std::string> schedules;      ///< Edits of the default schedule, timed in place of the candidates.
  std::vector<Mode> modes = {Mode::fast};  ///< The choice of `Linear` in each of these is timed.
  bool cutlass = false;                    ///< CUTLASS's mma.sync GEMM is the control, in place of cuBLAS.
  bool pdl = false;                        ///< Time each schedule with PDL too.
  bool sweep = false;                      ///< Tune on other weights first, and time the winners.
  bool reuse = false;                      ///< Also time one copy of the weights, which may stay in the cache.
  bool quick = false;  ///< Time only each layout's first schedule, in short turns. This suits many token counts.
  bool energy = false;
  bool once = false;  ///< Launch and check each schedule once, with no graph and no control: for a profiler.
  bool json = false;
  std::filesystem::path output;  ///< If it is not empty, the JSON is also written to this file.
};

/// Prints each row as it is measured. Returns how many failed.
int run(const Options& options);

}  // namespace welter::bench
