// `-` as a path: standard input or output.
#pragma once

#include <filesystem>
#include <span>

#include "welter/bundle.hpp"

namespace welter::cli {

inline bool is_pipe(const std::filesystem::path& path) { return path == "-"; }

/// Throws if standard output is closed or a terminal, so that no work is done for nothing. From then on a reader that
/// goes away is an error rather than a signal, so that the spool is still removed.
void require_output_pipe();
void write_to_pipe(std::span<const std::byte> bytes);

/// A packed file is read from its end and written out of order, so on its way through a pipe it rests in the
/// temporary folder.
class Spool {
 public:
  Spool() = default;
  Spool(const Spool&) = delete;
  Spool& operator=(const Spool&) = delete;
  ~Spool();

  /// `path`, or for `-` a file with all of standard input.
  std::filesystem::path input(const std::filesystem::path& path, const CallOptions& call);
  /// Where to create the file that `send_output` will send.
  std::filesystem::path output();
  void send_output(const CallOptions& call);

 private:
  const std::filesystem::path& folder();

  std::filesystem::path folder_;
};

}  // namespace welter::cli
