// Timing and checking launches, alone or interleaved.
#pragma once

#include <functional>
#include <span>

#include "results.hpp"
#include "workload.hpp"

namespace welter::bench {

/// Something to time, and its row.
struct Trial {
  Row row;
  std::function<void(int copy)> launch;
  /// The limit for the largest `relative_error`. A trial with no tokens has no outputs to check.
  double error_limit = 1;
};

/// Some of a library's algorithms round partial sums to BF16. They are less exact than ours must be, yet count as the
/// baseline.
inline constexpr double kLibraryErrorLimit = 64;

/// A trial that throws or gives wrong outputs gets a failure in its row, and is skipped from then on.
class Trials {
 public:
  Trials(Rig& rig, const Board& board, Results& results) : rig_(rig), board_(board), results_(results) {}

  /// Runs `step`, and says whether the row is still free of failure. If the device is lost, reports the row and ends
  /// the process.
  bool attempt(Row& row, const std::function<void()>& step);

  /// One checked launch, with no graph and no clock.
  void run_once(Trial& trial, Workload& workload);

  /// A few milliseconds of timing, enough to rank candidates. `estimate` is in microseconds, or 0 if unknown.
  void time_briefly(Trial& trial, Workload& workload, double estimate);

  /// Times every trial in turn on each seed of inputs, so that a drifting clock treats all alike.
  void time_interleaved(std::span<Trial> trials, Workload& workload, double estimate);

  /// Does the same in turns of about a millisecond, back to back. Those are too short for a power limit to react, so
  /// all trials run at one clock. Each trial's recording is checked on each of the first `seeds` seeds.
  void time_in_short_turns(std::span<Trial> trials, Workload& workload, double estimate, int seeds);

  void measure_energy(Trial& trial);

 private:
  Recording record(const Trial& trial, int launches);
  void checked(Trial& trial, Workload& workload, const std::function<void()>& work);

  Rig& rig_;
  const Board& board_;
  Results& results_;
};

}  // namespace welter::bench
