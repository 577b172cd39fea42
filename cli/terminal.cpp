#include "terminal.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <iostream>

#include "bundle_text.hpp"

namespace welter::cli {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

std::atomic<int> caught_signal = 0;

void catch_signals() {
  struct sigaction action = {};
  action.sa_handler = [](int signal) { caught_signal = signal; };
  action.sa_flags = SA_RESTART | SA_RESETHAND;  // A second Ctrl-C ends the process at once.
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction inherited = {};
    sigaction(signal, nullptr, &inherited);
    if (inherited.sa_handler != SIG_IGN) sigaction(signal, &action, nullptr);  // As under nohup.
  }
  std::signal(SIGXFSZ, SIG_IGN);  // The write fails instead, with a message.
}

/// One line that is redrawn on a terminal; in a log, a new line now and then.
class ProgressLine {
 public:
  explicit ProgressLine(const char* verb) : verb_(verb) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { clear(); }

  void update(std::uint64_t done, std::uint64_t total) {
    const Clock::time_point now = Clock::now();
    if (done == 0 || now - shown_ < (is_terminal_ ? 100ms : 5000ms)) return;
    shown_ = now;
    const double seconds = std::chrono::duration<double>(now - start_).count();
    const double fraction = static_cast<double>(done) / static_cast<double>(total);
    clear();
    std::cerr << fmt::format("{}: {:.0f}% of {}, {}/s, {:.0f} s left{}", verb_, 100 * fraction,
                             size_text(static_cast<double>(total)), size_text(static_cast<double>(done) / seconds),
                             seconds / fraction - seconds, is_terminal_ ? "" : "\n");
    is_drawn_ = is_terminal_;
  }
  void clear() {
    if (is_drawn_) std::cerr << "\r\x1b[K";
    is_drawn_ = false;
  }

 private:
  const char* verb_;
  bool is_terminal_ = isatty(STDERR_FILENO) != 0;
  bool is_drawn_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

}  // namespace

void run_in_terminal(const char* verb, bool shows_progress, const std::function<void(CallOptions)>& action,
                     const char* if_interrupted) {
  catch_signals();
  ProgressLine line(verb);
  CallOptions call;
  call.progress = [&](std::uint64_t done, std::uint64_t total) {
    if (shows_progress) line.update(done, total);
    return caught_signal == 0;
  };
  call.warn = [&](const std::string& message) {
    line.clear();
    std::cerr << "welter: warning: " << message << '\n';
  };
  try {
    action(call);
  } catch (const Cancelled&) {
    line.clear();
    std::cerr << "welter: interrupted; " << if_interrupted << '\n';
    std::raise(caught_signal);  // So that a shell's loop stops too.
    throw;
  }
}

void print_result(const std::string& text) {
  if (fcntl(STDOUT_FILENO, F_GETFD) < 0) return;  // Whoever closed it wants no result.
  if (!(std::cout << text << '\n' << std::flush)) throw Error("cannot write to standard output");
}

}  // namespace welter::cli
