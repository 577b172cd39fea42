// Rows of results, written as a table or as JSON the moment that each is known.
#pragma once

#include <fstream>
#include <ostream>
#include <string>
#include <vector>

#include "bench.hpp"
#include "board.hpp"
#include "rig.hpp"
#include "row.hpp"

namespace welter::bench {

/// The JSON is one object, {"run": {...}, "rows": [...], "summary": [...]}, with a line for each row. If the process
/// is killed, appending "]}" completes it.
/// How the control's library is named in JSON and in the table.
struct Library {
  std::string_view key;
  std::string_view title;
};

class Results {
 public:
  Results(const Options& options, const Rig& rig, const Board& board);
  Results(const Results&) = delete;
  Results& operator=(const Results&) = delete;
  ~Results() { finish(); }

  void add(const Row& row);
  /// Adds the summary, and ends the JSON.
  void finish();
  /// Throws if any write so far has failed.
  void require_written() const;
  [[nodiscard]] int failures() const { return failures_; }

 private:
  void write_json(const std::string& text);
  void print(const Row& row);

  bool table_;
  bool on_gpu_;
  Library library_;
  std::ofstream file_;
  std::vector<std::ostream*> json_;
  std::vector<Row> rule_rows_;
  const Case* heading_ = nullptr;
  int rows_ = 0;
  int failures_ = 0;
};

}  // namespace welter::bench
