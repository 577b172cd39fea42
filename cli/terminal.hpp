// Progress, warnings and Ctrl-C for a long call.
#pragma once

#include <functional>

#include "welter/call_options.hpp"

namespace welter::cli {

/// Runs `action` with options that report progress and warnings to standard error. A signal such as Ctrl-C cancels it,
/// and once it has cleaned up, the process ends by that signal.
void run_in_terminal(const char* verb, bool shows_progress, const std::function<void(CallOptions)>& action,
                     const char* if_interrupted = "nothing was written");

/// Prints a line, and throws if it could not be written.
void print_result(const std::string& text);

}  // namespace welter::cli
