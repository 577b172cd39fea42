#include "base/thread_pool.hpp"

#include <omp.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace welter {
namespace {

using Lock = std::unique_lock<std::mutex>;

/// A thread spins for this long before it sleeps. That covers a wait for the pool's lock, and loops that follow one
/// another closely. On a busy core, longer spinning uses up the thread's time slice, so that it is stopped within a
/// task.
constexpr std::chrono::microseconds kSpinTime(20);

/// A worker that has had nothing to do for this long ends, which frees its thread-local buffers.
constexpr std::chrono::seconds kIdleTime(1);

/// Returns whether `is_ready` became true in time.
template <class Predicate>
bool spin_until(Predicate is_ready) {
  const auto end = std::chrono::steady_clock::now() + kSpinTime;
  while (!is_ready()) {
    if (std::chrono::steady_clock::now() >= end) return false;
  }
  return true;
}

/// All workers want the lock at the same moment and hold it only briefly, so they do not go straight to sleep on it.
void acquire(Lock& lock) {
  if (!spin_until([&] { return lock.try_lock(); })) lock.lock();
}

/// With OMP_PROC_BIND, OpenMP binds the main thread to one core, and a new thread inherits that.
void use_all_openmp_places() {
  cpu_set_t cpus = {};
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> numbers(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, numbers.data());
    for (const int number : numbers) CPU_SET(number, &cpus);
  }
  if (CPU_COUNT(&cpus) > 0) sched_setaffinity(0, sizeof(cpus), &cpus);
}

/// One call of `run_tasks`.
class Loop {
 public:
  Loop(std::size_t count, int threads, const std::function<void(std::size_t)>& task)
      : most_workers(static_cast<int>(std::min<std::size_t>(count, threads)) - 1), count_(count), task_(task) {}

  const int most_workers;
  std::atomic<int> workers = 0;  ///< Changed only under the pool's lock.

  [[nodiscard]] bool wants_worker() const { return workers < most_workers && next_ < count_; }

  /// Returns when no task is left to start.
  void work() {
    try {
      for (std::size_t index = next_++; index < count_; index = next_++) task_(index);
    } catch (...) {
      next_ = count_;
      if (!has_failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::size_t count_;
  const std::function<void(std::size_t)>& task_;
  std::atomic<std::size_t> next_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr failure_;
};

class Pool {
 public:
  void run(Loop& loop) {
    Lock lock(mutex_, std::defer_lock);
    acquire(lock);
    for (; workers_ < loop.most_workers; ++workers_) std::thread(&Pool::serve, this).detach();
    loops_.push_back(&loop);
    ++loops_started_;
    lock.unlock();
    for (int worker = 0; worker < loop.most_workers; ++worker) loop_started_.notify_one();

    loop.work();
    spin_until([&] { return loop.workers == 0; });
    acquire(lock);
    worker_left_.wait(lock, [&] { return loop.workers == 0; });
    std::erase(loops_, &loop);
  }

 private:
  void serve() {
    use_all_openmp_places();
    Lock lock(mutex_);
    while (Loop* loop = wait_for_loop(lock)) {
      ++loop->workers;
      lock.unlock();
      loop->work();
      acquire(lock);
      if (--loop->workers == 0) worker_left_.notify_all();
    }
    --workers_;
  }

  /// Returns null if no loop has wanted a worker for `kIdleTime`.
  Loop* wait_for_loop(Lock& lock) {
    Loop* found = nullptr;
    const auto find = [&] {
      const auto loop = std::ranges::find_if(loops_, &Loop::wants_worker);
      found = loop == loops_.end() ? nullptr : *loop;
      return found != nullptr;
    };
    if (find()) return found;
    const std::uint64_t seen = loops_started_;
    lock.unlock();
    spin_until([&] { return loops_started_ != seen; });
    acquire(lock);
    loop_started_.wait_for(lock, kIdleTime, find);
    return found;
  }

  std::mutex mutex_;
  std::condition_variable loop_started_;
  std::condition_variable worker_left_;
  std::vector<Loop*> loops_;
  std::atomic<std::uint64_t> loops_started_ = 0;
  int workers_ = 0;
};

/// It is never destroyed, since workers may still be waiting in it when the process exits.
Pool* pool = nullptr;

/// A child of fork() has none of its parent's workers, and one of them may have held the lock. So it gets a new pool.
[[gnu::constructor]] void create_pool() {
  pool = new Pool;
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
}

}  // namespace

void run_tasks(std::size_t count, int threads, const std::function<void(std::size_t)>& task) {
  Loop loop(count, threads, task);
  if (loop.most_workers > 0) {
    pool->run(loop);
  } else {
    loop.work();
  }
  loop.rethrow_failure();
}

}  // namespace welter
