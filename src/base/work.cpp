#include "base/work.hpp"

#include <omp.h>

#include <algorithm>

#include "base/thread_pool.hpp"

namespace welter {
namespace {

/// Each thread holds a few chunks' worth of buffers, so this bounds the memory. No disk keeps up with so many.
constexpr int kMaxThreads = 32;

/// About as long as a chunk takes to code. Waking a thread that has gone to sleep can take as long again.
constexpr std::chrono::milliseconds kPollingTime(1);

}  // namespace

Work::Work(CallOptions call, std::uint64_t total_bytes)
    : call_(std::move(call)),
      threads_(std::min(call_.threads > 0 ? call_.threads : omp_get_max_threads(), kMaxThreads)),
      total_bytes_(total_bytes) {
  if (call_.threads < 0) throw Error("the number of threads cannot be negative");
}

Work Work::aside() {
  return Work({.threads = threads_, .progress = [this](std::uint64_t, std::uint64_t) { return advance(0), true; }});
}

void Work::for_each(std::size_t count, const std::function<void(std::size_t)>& task) const {
  run_tasks(count, threads_, task);
}

void Work::advance(std::uint64_t bytes) {
  const std::uint64_t done = done_bytes_ += bytes;
  if (!call_.progress || std::this_thread::get_id() != owner_) return;
  if (!call_.progress(std::min(done, total_bytes_), total_bytes_)) throw Cancelled();
}

void Work::warn(const std::string& message) {
  warnings_.push_back(message);
  if (call_.warn) call_.warn(message);
}

double Work::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

bool Turns::take(std::size_t index, const std::function<void()>& step) {
  const auto is_due = [&] { return next_ == index || is_abandoned_; };
  const auto sleep_time = std::chrono::steady_clock::now() + kPollingTime;
  while (!is_due() && std::chrono::steady_clock::now() < sleep_time) std::this_thread::yield();
  std::unique_lock lock(mutex_, std::defer_lock);
  if (!is_due()) {
    lock.lock();
    changed_.wait(lock, is_due);
    lock.unlock();
  }
  if (is_abandoned_) return false;
  step();
  lock.lock();
  ++next_;
  lock.unlock();
  changed_.notify_all();
  return true;
}

void Turns::abandon() {
  const std::scoped_lock lock(mutex_);
  is_abandoned_ = true;
  changed_.notify_all();
}

}  // namespace welter
