// Spreading chunks over threads, and telling the caller how far they are.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "welter/call_options.hpp"

namespace welter {

/// One call's threads, progress and warnings.
class Work {
 public:
  explicit Work(CallOptions call, std::uint64_t total_bytes = 0);

  bool is_in_order = false;  ///< Whether output must be written from its start to its end, as to a pipe.

  /// For a side task, which has the same threads and can be cancelled, but whose bytes do not count as progress.
  [[nodiscard]] Work aside();

  [[nodiscard]] int threads() const { return threads_; }

  /// Runs `task` for every index, starting them in order. After one throws, starts no more, and throws the same.
  void for_each(std::size_t count, const std::function<void(std::size_t index)>& task) const;

  /// Any thread may call it. On the one that made this object it reports progress, and may throw `Cancelled`.
  void advance(std::uint64_t bytes);
  void warn(const std::string& message);

  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }
  /// The time since this object was made.
  [[nodiscard]] double seconds() const;

 private:
  CallOptions call_;
  int threads_;
  std::uint64_t total_bytes_;
  std::atomic<std::uint64_t> done_bytes_ = 0;
  std::vector<std::string> warnings_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Runs `action`, and returns the message of any error but a cancellation.
template <class Action>
std::optional<std::string> failure_of(Action action) {
  try {
    action();
  } catch (const Cancelled&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
  return std::nullopt;
}

/// Lets the tasks of `Work::for_each` each do one step in the order of their indices.
class Turns {
 public:
  /// Every task must call this, or `abandon`. Returns false, without the step, once any has called that.
  bool take(std::size_t index, const std::function<void()>& step);
  void abandon();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<std::size_t> next_ = 0;
  std::atomic<bool> is_abandoned_ = false;
};

}  // namespace welter
