#include "trials.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>

namespace welter::bench {
namespace {

/// The number of samples, not counting a first one that warms up.
constexpr int kSamples = 3;
/// A replay this long gives a steady time without a warm-up or repeats.
constexpr double kLongMicroseconds = 2000;
/// Long products take a GPU to its power limit, where its clock swings for tens of milliseconds.
constexpr double kSettledMicroseconds = 100e3;
/// With this much work in a graph, its own cost of a few microseconds does not matter.
constexpr double kGraphMicroseconds = 600;
/// PDL gains between launches, so one alone would not show it.
constexpr int kFewestLaunches = 2;
constexpr int kMostLaps = 8;
constexpr int kLaunchesOfOneCopy = 10;

/// A graph goes through all the copies a whole number of times, so that each copy is used again as late as possible.
int launches_for(const Row& row, double estimate) {
  const int lap = row.copies == 1 ? kLaunchesOfOneCopy : row.copies;
  if (estimate <= 0) return lap;
  return lap * static_cast<int>(std::clamp(std::ceil(kGraphMicroseconds / (lap * estimate)), 1.0, 1.0 * kMostLaps));
}

/// A product so slow that a round of the copies is very long is bound by arithmetic, and the cache does not flatter it.
int launches_in_short_turn(const Row& row, double estimate) {
  const double affordable = std::max<double>(kFewestLaunches, std::ceil(2 * kLongMicroseconds / estimate));
  return static_cast<int>(std::min<double>(affordable, launches_for(row, estimate)));
}

void add_samples(Row& row, std::span<const double> replays, int launches) {
  for (const double microseconds : replays) row.samples.push_back(microseconds / launches);
}

}  // namespace

bool Trials::attempt(Row& row, const std::function<void()>& step) {
  if (!row.failure.empty()) return false;
  try {
    try {
      step();
    } catch (const DeviceLost&) {
      throw;
    } catch (const Error& error) {
      // Waiting tells a refused launch from a crash, which any later call would report as its own error.
      rig_.wait();
      row.failure = error.what();
    }
  } catch (const DeviceLost& lost) {
    row.failure = lost.what();
    results_.add(row);
    results_.finish();
    fmt::print(stderr, "welter: {}, so the benchmark ends at the last row shown\n", lost.what());
    std::_Exit(EXIT_FAILURE);  // Freeing memory would wait for the hung kernel.
  }
  return row.failure.empty();
}

Recording Trials::record(const Trial& trial, int launches) {
  return rig_.record([&trial, launches] {
    for (int launch = 0; launch < launches; ++launch) trial.launch(launch % trial.row.copies);
  });
}

void Trials::checked(Trial& trial, Workload& workload, const std::function<void()>& work) {
  Row& row = trial.row;
  attempt(row, [&] {
    workload.poison_outputs(row.tokens);
    work();
    rig_.wait();
    if (row.tokens == 0) return;
    row.error = std::max<double>(row.error.value_or(0), workload.worst_error(row.tokens));
    if (*row.error > trial.error_limit) {
      row.failure = fmt::format("wrong or unwritten outputs: {:.3g} times the tolerance", *row.error);
    }
  });
}

void Trials::run_once(Trial& trial, Workload& workload) {
  checked(trial, workload, [&] { trial.launch(0); });
}

void Trials::time_briefly(Trial& trial, Workload& workload, double estimate) {
  // A product so slow that a round of the copies is long is bound by arithmetic, and the cache does not flatter it.
  const double affordable = estimate > 0 ? std::ceil(kLongMicroseconds / estimate) : trial.row.copies;
  const int launches = static_cast<int>(std::min<double>(affordable, trial.row.copies));
  // A kernel is loaded on its first launch, which is best kept out of a capture.
  if (!attempt(trial.row, [&] { trial.launch(trial.row.copies - 1); })) return;
  checked(trial, workload, [&] {
    const Recording recording = record(trial, launches);
    const bool is_long = launches * estimate >= kLongMicroseconds;
    const std::vector<double> replays = rig_.time(recording, is_long ? 1 : 1 + kSamples);
    add_samples(trial.row, std::span(replays).last(is_long ? 1 : kSamples), launches);
  });
}

void Trials::time_interleaved(std::span<Trial> trials, Workload& workload, double estimate) {
  std::vector<Recording> recordings(trials.size());
  for (std::size_t index = 0; index < trials.size(); ++index) {
    Trial& trial = trials[index];
    trial.row.samples.clear();
    run_once(trial, workload);
    attempt(trial.row, [&] { recordings[index] = record(trial, launches_for(trial.row, estimate)); });
  }
  for (int seed = 0; seed < workload.input_seeds(); ++seed) {
    workload.use_inputs(seed);
    for (std::size_t index = 0; index < trials.size(); ++index) {
      Trial& trial = trials[index];
      const int launches = launches_for(trial.row, estimate);
      const bool is_long = rig_.queue().device.is_cuda() && launches * estimate >= kLongMicroseconds;
      checked(trial, workload, [&] {
        if (!is_long)
          return add_samples(
              trial.row, std::span<const double>(rig_.time(recordings[index], 1 + kSamples)).last(kSamples), launches);
        const int half = static_cast<int>(std::ceil(kSettledMicroseconds / 2 / (launches * estimate)));
        const std::vector<double> times = rig_.time(recordings[index], 2 * half);
        trial.row.samples.push_back(std::reduce(times.begin() + half, times.end()) / half / launches);
      });
    }
  }
}

void Trials::time_in_short_turns(std::span<Trial> trials, Workload& workload, double estimate, int seeds) {
  std::vector<Recording> recordings(trials.size());
  for (std::size_t index = 0; index < trials.size(); ++index) {
    Trial& trial = trials[index];
    trial.row.samples.clear();
    run_once(trial, workload);
    attempt(trial.row, [&] {
      if (estimate <= 0) estimate = rig_.time([&] { trial.launch(0); }, 2).back();
      recordings[index] = record(trial, launches_in_short_turn(trial.row, estimate));
    });
  }
  for (int seed = 0; seed < seeds; ++seed) {
    workload.use_inputs(seed);
    std::vector<std::size_t> order;
    for (std::size_t index = 0; index < trials.size(); ++index) {
      checked(trials[index], workload, recordings[index]);
      if (trials[index].row.failure.empty()) order.push_back(index);
    }
    if (order.empty()) return;
    // The trials run forwards and then backwards, which cancels the clock's drift. The extra turn at the start only
    // hides the host's delay in launching.
    std::vector turns{recordings[order.back()]};
    for (const std::size_t index : order) turns.push_back(recordings[index]);
    for (auto index = order.rbegin(); index != order.rend(); ++index) turns.push_back(recordings[*index]);
    std::vector<double> times;
    Row& last = trials[order.back()].row;
    attempt(last, [&] { times = rig_.time(turns); });
    for (std::size_t place = 0; place < order.size(); ++place) {
      Row& row = trials[order[place]].row;
      if (times.empty()) {
        row.failure = last.failure;
      } else {
        const double both = times[1 + place] + times[times.size() - 1 - place];
        row.samples.push_back(both / 2 / launches_in_short_turn(row, estimate));
      }
    }
  }
}

void Trials::measure_energy(Trial& trial) {
  Row& row = trial.row;
  attempt(row, [&] {
    const int launches = launches_for(row, row.microseconds());
    if (const std::optional<Power> power = board_.measure(rig_, record(trial, launches))) {
      row.watts = power->watts;
      row.millijoules = power->watts * power->microseconds / launches / 1e3;
    }
  });
}

}  // namespace welter::bench
