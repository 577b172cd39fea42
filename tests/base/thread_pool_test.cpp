#include "base/thread_pool.hpp"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <latch>
#include <mutex>
#include <set>
#include <stdexcept>
#include <thread>
#include <vector>

namespace welter {
namespace {

bool runs_each_task_once(std::size_t count, int threads) {
  std::vector<std::atomic<int>> runs(count);
  run_tasks(count, threads, [&](std::size_t index) { ++runs.at(index); });
  return std::ranges::all_of(runs, [](const std::atomic<int>& times) { return times == 1; });
}

/// Returns only if that many threads run tasks at the same time.
void meet(int threads) {
  std::latch all_there(threads);
  run_tasks(threads, threads, [&](std::size_t) { all_there.arrive_and_wait(); });
}

TEST(ThreadPool, RunsEachTaskOnce) {
  for (const std::size_t count : {0, 1, 2, 7, 1000}) {
    for (const int threads : {1, 2, 9}) EXPECT_TRUE(runs_each_task_once(count, threads)) << count << " on " << threads;
  }
}

TEST(ThreadPool, UsesAsManyThreadsAsAskedForAndNoMore) {
  meet(8);
  std::mutex mutex;
  std::set<std::thread::id> used;
  run_tasks(300, 3, [&](std::size_t) {
    std::this_thread::sleep_for(std::chrono::microseconds(10));
    const std::scoped_lock lock(mutex);
    used.insert(std::this_thread::get_id());
  });
  EXPECT_LE(used.size(), 3);
}

TEST(ThreadPool, ALoopDoesNotWaitForWorkersThatTookNoneOfItsTasks) {
  constexpr int kThreads = 40;  // More than any other test asks for, so these tasks occupy every worker.
  std::latch all_occupied(kThreads + 1);
  std::latch released(1);
  const std::jthread other([&] {
    run_tasks(kThreads, kThreads, [&](std::size_t) {
      all_occupied.count_down();
      released.wait();
    });
  });
  all_occupied.arrive_and_wait();
  EXPECT_TRUE(runs_each_task_once(100, 4));
  released.count_down();
}

TEST(ThreadPool, AFailureStopsTheLoopAndIsThrownWhenItsOtherTasksHaveEnded) {
  std::latch all_started(3);
  std::atomic<int> ended = 0;
  const auto task = [&](std::size_t) {
    all_started.arrive_and_wait();
    std::this_thread::sleep_for(std::chrono::milliseconds(ended));
    ++ended;
    throw std::domain_error("failed");
  };
  EXPECT_THROW(run_tasks(1000, 3, task), std::domain_error);
  EXPECT_EQ(ended, 3);
}

TEST(ThreadPool, LoopsMayRunInsideEachOtherAndSideBySide) {
  std::atomic<int> right = 0;
  run_tasks(200, 4, [&](std::size_t index) { right += runs_each_task_once(index, 3) ? 1 : 0; });
  EXPECT_EQ(right, 200);
}

TEST(ThreadPool, AChildThatIsForkedDuringALoopHasWorkersOfItsOwn) {
  const std::jthread other([](const std::stop_token& stop) {
    while (!stop.stop_requested()) run_tasks(4, 4, [](std::size_t) {});
  });
  for (int round = 0; round < 10; ++round) {
    meet(4);
    const pid_t child = fork();
    if (child == 0) {
      alarm(30);
      meet(4);
      _exit(0);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
  }
}

}  // namespace
}  // namespace welter
