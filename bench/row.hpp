// One measurement.
#pragma once

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "cases.hpp"
#include "weights/schedule/schedule.hpp"
#include "welter/linear.hpp"

namespace welter::bench {

enum class Subject {
  product,    ///< One of our schedules, timed beside the controls.
  candidate,  ///< One of our schedules, timed briefly on the tuning weights.
  library,    ///< The uncompressed control: cuBLAS or CUTLASS.
  read,
  decode,
  encode
};

struct Row {
  Subject subject = Subject::product;
  const Case* source = nullptr;
  std::int64_t tokens = 0;
  /// The tokens that cuBLAS was given, which are more than `tokens` if that is faster.
  std::int64_t padded_tokens = 0;
  std::string algorithm;  ///< CUTLASS's tile and split.
  std::optional<MatrixInfo> matrix;
  std::optional<Schedule> schedule;
  Mode mode = Mode::fast;
  bool is_default = false;  ///< A `Linear` with no plan chooses this schedule in that mode.
  bool is_tuned = false;    ///< This was the fastest schedule of its family on the tuning weights.
  int copies = 0;           ///< The copies of the weights, which are used in turn.
  bool beyond_cache = false;
  std::int64_t bytes = 0;       ///< The bytes that the subject has to move.
  std::vector<double> samples;  ///< Microseconds for one launch.
  std::optional<double> library_microseconds;
  std::optional<double> dense_microseconds;
  std::optional<double> millijoules;
  std::optional<double> watts;
  std::optional<double> error;  ///< The largest `relative_error`.
  std::string failure;

  [[nodiscard]] bool is_timed() const { return failure.empty() && !samples.empty(); }
  /// Returns the median, or infinity unless `is_timed`.
  [[nodiscard]] double microseconds() const {
    if (!is_timed()) return std::numeric_limits<double>::infinity();
    std::vector<double> sorted = samples;
    std::ranges::sort(sorted);
    return (sorted[sorted.size() / 2] + sorted[(sorted.size() - 1) / 2]) / 2;
  }
  [[nodiscard]] bool pdl() const { return schedule && schedule->pdl; }
};

}  // namespace welter::bench
