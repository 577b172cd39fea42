// The threads that read, write and encode weights.
//
// OpenMP ends each loop at a barrier, where the team spins until every member has arrived. On a machine that is busy
// with other work, each loop then waits for whichever thread the kernel runs last. Here a loop waits only for the
// threads that took one of its tasks, and a thread that waits goes to sleep.
#pragma once

#include <cstddef>
#include <functional>

namespace welter {

/// Runs `task` for every index below `count`, starting them in order, on the calling thread and up to `threads` - 1
/// others. After a task throws, no more are started, and the exception is thrown from here.
/// It may be called from several threads at once, from within a task, and in a child of fork().
void run_tasks(std::size_t count, int threads, const std::function<void(std::size_t index)>& task);

}  // namespace welter
