#include "results.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>
#include <utility>

#include "provenance.hpp"
#include "schedules.hpp"
#include "summary.hpp"

namespace welter::bench {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array<std::string_view, 6> kSubjects = {"product", "candidate", "", "read", "decode", "encode"};
constexpr std::string_view kColumns = "{:>6}  {:<26}{:>10}{:>8}{:>8}{:>8}{:>8}{:>8}  {}\n";

std::string_view subject_name(Subject subject, Library library) {
  return subject == Subject::library ? library.key : kSubjects.at(static_cast<std::size_t>(subject));
}

double rounded(double value) { return std::round(value * 1e4) / 1e4; }

std::string one_line(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

Json schedule_json(const Schedule& schedule, Layout layout, bool on_gpu) {
  Json json = {{"pipeline", pipeline_name(schedule.pipeline, layout)}, {"pdl", schedule.pdl}};
  if (!on_gpu || schedule.pipeline == Pipeline::full_decode) return json;
  json["kernel"] = kernel_name(schedule.kernel);
  for (const ScheduleField& field : kScheduleFields) json[std::string(field.name)] = schedule.*field.member;
  json["multicast"] = schedule.multicast;
  json["adds_in_workspace"] = schedule.adds_in_workspace;
  return json;
}

void add_times(const Row& row, Library library, Json& json) {
  const double microseconds = row.microseconds();
  json["microseconds"] = rounded(microseconds);
  if (row.subject == Subject::candidate) return;
  json["fastest_microseconds"] = rounded(std::ranges::min(row.samples));
  json["slowest_microseconds"] = rounded(std::ranges::max(row.samples));
  json["gigabytes_per_second"] = rounded(static_cast<double>(row.bytes) / microseconds / 1e3);
  if (row.library_microseconds) {
    json[fmt::format("speedup_over_{}", library.key)] = rounded(*row.library_microseconds / microseconds);
  }
  if (row.dense_microseconds) json["speedup_over_dense"] = rounded(*row.dense_microseconds / microseconds);
  if (row.millijoules) json["millijoules"] = rounded(*row.millijoules);
  if (row.watts) json["watts"] = rounded(*row.watts);
  if (row.subject == Subject::encode) return;
  json["copies"] = row.copies;
  json["beyond_cache"] = row.beyond_cache;
}

Json case_json(const Case& source) {
  return {{"weights", source.weights},
          {"real", source.real},
          {"out_features", source.shape.out_features},
          {"in_features", source.shape.in_features}};
}

Json row_json(const Row& row, Library library, bool on_gpu) {
  Json json = {{"subject", subject_name(row.subject, library)}};
  json.update(case_json(*row.source));
  if (row.tokens != 0) json["tokens"] = row.tokens;
  if (row.padded_tokens != 0) json["padded_tokens"] = row.padded_tokens;
  if (!row.algorithm.empty()) json["algorithm"] = row.algorithm;
  if (row.matrix) json["layout"] = layout_name(row.matrix->layout);
  if (row.matrix && row.matrix->packed_bytes != 0) {
    json["bits_per_weight"] = rounded(row.matrix->bits_per_weight());
    json["byte_ceiling"] = rounded(16 / row.matrix->bits_per_weight());
    if (row.subject == Subject::encode) {
      json["patches"] = row.matrix->patches;
      json["verbatim_tiles"] = row.matrix->verbatim_tiles;
      json["max_tile_bytes"] = row.matrix->max_tile_bytes;
    }
  }
  if (row.matrix && row.schedule) {
    json.update(schedule_json(*row.schedule, row.matrix->layout, on_gpu));
    json["mode"] = mode_name(row.mode);
    json["default"] = row.is_default;
    json["tuned"] = row.is_tuned;
  }
  if (row.is_timed()) add_times(row, library, json);
  if (row.error) json["error"] = rounded(*row.error);
  if (!row.failure.empty()) json["failure"] = row.failure;
  return json;
}

Json summary_json(const Summary& summary) {
  Json json = case_json(*summary.source);
  json["layout"] = layout_name(summary.layout);
  json["mode"] = mode_name(summary.mode);
  json["pdl"] = summary.pdl;
  json["first_tokens"] = summary.first_tokens;
  json["last_tokens"] = summary.last_tokens;
  json["counts"] = summary.counts;
  if (summary.failures != 0) {
    json["failures"] = summary.failures;
    return json;
  }
  json["worst_speedup"] = rounded(summary.worst);
  json["worst_tokens"] = summary.worst_tokens;
  json["geometric_mean_speedup"] = rounded(summary.geometric_mean);
  return json;
}

std::string heading(const Case& source) {
  return fmt::format("\n{}x{}, {} weights {:?}\n", source.shape.out_features, source.shape.in_features,
                     source.real ? "real" : "synthetic", source.weights);
}

std::string summary_table(std::span<const Summary> summaries, std::string_view control) {
  std::string text = fmt::format("\nSummary: the built-in rule's speed-up over {}\n", control);
  const Case* source = nullptr;
  for (const Summary& summary : summaries) {
    if (summary.source != std::exchange(source, summary.source)) text += heading(*summary.source);
    const std::string name = fmt::format("{}{}{}", layout_name(summary.layout),
                                         summary.mode == Mode::fast ? "" : " invariant", summary.pdl ? " +pdl" : "");
    text += fmt::format("  {:<23}{:>5} to {:<5} tokens: ", name, summary.first_tokens, summary.last_tokens);
    text += summary.failures != 0 ? fmt::format("{} of {} counts FAILED\n", summary.failures, summary.counts)
                                  : fmt::format("geometric mean {:.3f}x, worst {:.3f}x at {}\n", summary.geometric_mean,
                                                summary.worst, summary.worst_tokens);
  }
  return text;
}

std::string title(const Row& row, Library library) {
  if (!row.matrix) return std::string(subject_name(row.subject, library));
  if (!row.schedule) return fmt::format("{} {}", subject_name(row.subject, library), layout_name(row.matrix->layout));
  std::string name = pipeline_name(row.schedule->pipeline, row.matrix->layout);
  if (row.schedule->pipeline == Pipeline::full_decode) name += fmt::format(" {}", layout_name(row.matrix->layout));
  return name + (row.schedule->pdl ? " +pdl" : "");
}

std::string remarks(const Row& row, bool on_gpu) {
  std::vector<std::string> parts;
  if (!row.failure.empty()) parts.push_back(fmt::format("FAILED: {:?}", row.failure));
  if (row.matrix && row.subject == Subject::encode && row.is_timed()) {
    parts.push_back(fmt::format("{:.3f} bits a weight, {} patches, {} verbatim tiles", row.matrix->bits_per_weight(),
                                row.matrix->patches, row.matrix->verbatim_tiles));
  }
  if (row.subject == Subject::decode && row.failure.empty()) parts.emplace_back("every bit right");
  if (row.matrix && row.schedule && on_gpu) {
    parts.push_back(describe(*row.schedule, row.matrix->layout));
    if (row.is_default) parts.emplace_back("default");
    if (row.is_tuned) parts.emplace_back("tuned");
  }
  if (!row.algorithm.empty()) parts.push_back(row.algorithm);
  if (row.mode != Mode::fast) parts.emplace_back(mode_name(row.mode));
  if (row.padded_tokens > row.tokens) parts.push_back(fmt::format("padded to {} tokens", row.padded_tokens));
  if (row.is_timed() && row.copies > 0 && !row.beyond_cache) {
    parts.push_back(row.copies == 1 ? "one copy reused" : "under 4x the cache");
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

}  // namespace

Results::Results(const Options& options, const Rig& rig, const Board& board)
    : table_(!options.json),
      on_gpu_(options.device.is_cuda()),
      library_(options.cutlass ? Library{"cutlass", "CUTLASS"} : Library{"cublas", "cuBLAS"}) {
  const Provenance facts = provenance(rig, board);
  if (options.json) json_.push_back(&std::cout);
  if (!options.output.empty()) {
    if (std::filesystem::exists(options.output))
      throw Error(fmt::format("{:?} already exists", options.output.string()));
    file_.open(options.output);
    if (!file_) throw Error(fmt::format("cannot create {:?}", options.output.string()));
    json_.push_back(&file_);
  }
  const std::string_view energy = !options.energy ? "not asked for" : board.has_energy_counter() ? "NVML" : "absent";
  Json run = {{"format", "welter-bench-1"}};
  for (const auto& [name, value] : facts) run[name] = value;
  run["threads"] = rig.queue().threads;
  run["cache_bytes"] = rig.cache_bytes();
  if (on_gpu_) run["control"] = library_.key;
  run["quick"] = options.quick;
  run["energy"] = energy;
  run["tolerance"] = "2^-8 |y| + 2^-10 sqrt(sum (w x)^2), against FP32; error is the largest fraction of it";
  write_json(fmt::format("{{\"run\":{},\"rows\":[\n", one_line(run)));
  if (!table_) return;
  for (const auto& [name, value] : facts) std::cout << fmt::format("{}: {}\n", name, value);
  if (options.energy) std::cout << fmt::format("energy: {}\n", energy);
}

void Results::add(const Row& row) {
  if (!row.failure.empty()) ++failures_;
  if (row.subject == Subject::product && row.is_default && row.copies > 1) rule_rows_.push_back(row);
  if (!json_.empty())
    write_json(fmt::format("{}{}\n", rows_++ == 0 ? " " : ",", one_line(row_json(row, library_, on_gpu_))));
  if (table_ && (row.subject != Subject::candidate || !row.failure.empty())) print(row);
  require_written();
}

void Results::require_written() const {
  if (file_.is_open() && !file_) throw Error("the results could not be written to their file");
  if (!std::cout) throw Error("cannot write to standard output");
}

void Results::finish() {
  const std::vector<Summary> summaries = summarise(std::exchange(rule_rows_, {}), on_gpu_);
  write_json("],\"summary\":[\n");
  for (const Summary& summary : summaries) {
    write_json(fmt::format("{}{}\n", &summary == summaries.data() ? " " : ",", one_line(summary_json(summary))));
  }
  write_json("]}\n");
  if (table_ && !summaries.empty())
    std::cout << summary_table(summaries, on_gpu_ ? library_.title : "dense") << std::flush;
  json_.clear();
}

void Results::write_json(const std::string& text) {
  for (std::ostream* stream : json_) *stream << text << std::flush;
}

void Results::print(const Row& row) {
  if (row.source != heading_) {
    heading_ = row.source;
    std::cout << heading(*heading_)
              << fmt::format(kColumns, "tokens", "", "us", "GB/s", library_.title, "dense", "ceiling", "mJ", "");
  }
  const double microseconds = row.microseconds();
  const auto speedup = [&](std::optional<double> control) {
    return control && row.is_timed() ? fmt::format("{:.3f}x", *control / microseconds) : "";
  };
  std::cout << fmt::format(
                   kColumns, row.tokens != 0 ? std::to_string(row.tokens) : "", title(row, library_),
                   row.is_timed() ? fmt::format("{:.2f}", microseconds) : "",
                   row.is_timed() ? fmt::format("{:.1f}", static_cast<double>(row.bytes) / microseconds / 1e3) : "",
                   speedup(row.library_microseconds), speedup(row.dense_microseconds),
                   row.matrix && row.schedule ? fmt::format("{:.3f}x", 16 / row.matrix->bits_per_weight()) : "",
                   row.millijoules ? fmt::format("{:.2f}", *row.millijoules) : "", remarks(row, on_gpu_))
            << std::flush;
}

}  // namespace welter::bench
