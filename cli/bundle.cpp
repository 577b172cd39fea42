// `welter pack`, `unpack`, `verify`, `update` and `inspect`.
#include "welter/bundle.hpp"

#include <fmt/core.h>

#include <iostream>
#include <memory>

#include "base/text.hpp"
#include "bundle_text.hpp"
#include "commands.hpp"
#include "pipes.hpp"
#include "storage/read/recognise.hpp"
#include "storage/read/report.hpp"
#include "terminal.hpp"

namespace welter::cli {
namespace {

struct Options {
  std::string from;
  std::string to;
  std::optional<std::string> against;
  std::vector<std::string> only;
  std::vector<std::string> base_paths;
  std::vector<std::string> source_base_paths;
  int threads = 0;
  bool json = false;
  bool quiet = false;
  bool tensors = false;
  bool in_place = false;
  bool salvage = false;
  bool share = false;
  std::optional<bool> values;

  [[nodiscard]] Bases bases() const { return {base_paths.begin(), base_paths.end()}; }
};

struct Result {
  std::string text;
  std::vector<std::string> losses{};  ///< If there are any, the command fails once it has printed them.
};

/// Adds a subcommand with the options that all share.
std::pair<CLI::App*, Options*> add_command(
    CLI::App& app, const char* name, const char* description,
    const std::function<Result(const Options&, const CallOptions&, Spool&)>& run) {
  const auto options = std::make_shared<Options>();
  CLI::App* command = app.add_subcommand(name, description);
  command->add_option("--threads", options->threads, "CPU threads (default: every core, up to 32)")
      ->check(CLI::Range(0, 4096));
  command->add_flag("--json", options->json, "Print the figures as JSON");
  command->add_flag("-q,--quiet", options->quiet, "Show no progress");
  command->callback([name, options, run] {
    if (is_pipe(options->to)) require_output_pipe();
    Result result;
    const auto action = [&](CallOptions call) {
      call.threads = options->threads;
      Spool spool;
      result = run(*options, call, spool);
    };
    run_in_terminal(name, !options->quiet, action,
                    options->in_place      ? "nothing is lost, and the same command goes on from here"
                    : is_pipe(options->to) ? "the output is incomplete"
                                           : "nothing was written");
    for (const std::string& loss : result.losses) std::cerr << "welter: lost: " << loss << '\n';
    if (!is_pipe(options->to)) {
      print_result(result.text);
    } else if (options->json || !options->quiet) {
      std::cerr << result.text << '\n';
    }
    if (!result.losses.empty()) throw Error("not everything could be restored");
  });
  return {command, options.get()};
}

void add_repeatable(CLI::App* command, const char* flag, const char* type, std::vector<std::string>& values,
                    const char* description) {
  command->add_option(flag, values, description)->type_name(type)->allow_extra_args(false);
}

void add_base(CLI::App* command, Options* options,
              const char* description = "A delta's base, if it has moved; may be repeated for a chain") {
  add_repeatable(command, "--base", "BASE", options->base_paths, description);
}

/// Adds DST, and `--in-place`, which stands for it.
CLI::Option* add_destination(CLI::App* command, Options* options, const char* description, const char* in_place) {
  CLI::Option* destination = command->add_option("DST", options->to, description);
  command->parse_complete_callback([options, destination] {
    if (!options->in_place && destination->empty()) throw CLI::RequiredError("DST");
    if (options->in_place && is_pipe(options->from)) throw CLI::ValidationError("--in-place", "a pipe has no place");
  });
  return command->add_flag("--in-place", options->in_place, in_place)->excludes(destination);
}

Result result(const Options& options, const Report& report, const std::string& done, bool is_chosen = false) {
  if (options.json) return {to_json(report), report.losses};
  return {fmt::format("{}: {}", printable(done), summary(report, is_chosen || !report.losses.empty())), report.losses};
}

Result run_pack(const Options& given, const CallOptions& call, Spool& spool) {
  const bool is_piped = is_pipe(given.to);
  const PackOptions options = {.only = given.only,
                               .bases = given.bases(),
                               .source_bases = {given.source_base_paths.begin(), given.source_base_paths.end()},
                               .share = given.share,
                               // What goes into a pipe is taken to come out in the working directory.
                               .final_path = is_piped ? given.to : ""};
  if (given.in_place) return result(given, pack_in_place(given.from, call, options), "Packed " + given.from);
  std::error_code ignored;
  if (is_piped && !is_pipe(given.from) && std::filesystem::is_directory(given.from, ignored)) {
    throw Error(fmt::format("a pipe takes one file, and {} is a folder: pack it to a folder, and send that with tar",
                            printable(given.from)));
  }
  const Report report =
      pack(spool.input(given.from, call), is_piped ? spool.output() : std::filesystem::path(given.to), call, options);
  if (is_piped) spool.send_output(call);
  return result(given, report, is_piped ? "Packed" : "Packed " + given.to);
}

Result run_unpack(const Options& given, const CallOptions& call, Spool& spool) {
  if (given.in_place) return result(given, unpack_in_place(given.from, call, given.bases()), "Unpacked " + given.from);
  const UnpackOptions options = {given.bases(), given.only, given.salvage};
  const std::filesystem::path bundle = spool.input(given.from, call);
  const bool is_piped = is_pipe(given.to);
  const Report report =
      is_piped ? unpack_to_stream(bundle, write_to_pipe, call, options) : unpack(bundle, given.to, call, options);
  return result(given, report, is_piped ? "Unpacked" : "Unpacked " + given.to, !given.only.empty());
}

Result run_verify(const Options& given, const CallOptions& call, Spool& spool) {
  std::optional<std::filesystem::path> against;
  if (given.against && is_pipe(*given.against) && is_pipe(given.from)) {
    throw CLI::ValidationError("--against", "only one of the two can come from the pipe");
  }
  if (given.against) against = spool.input(*given.against, call);
  const Report report = verify(spool.input(given.from, call), against, call, given.bases());
  const std::string restores = against ? ", and restores " + *given.against + " exactly" : "";
  const char* exception = report.left_out.empty() ? "" : ", except for what is listed below";
  Result verdict = result(given, report, given.from + " is sound" + restores + exception);
  for (const std::string& path : report.left_out) {
    if (!given.json) verdict.text += "\nnot in the bundle: " + printable(path);
  }
  return verdict;
}

Result run_update(const Options& given, const CallOptions& call, Spool& /*spool*/) {
  const Report report = update(given.from, call);
  if (given.json) return {to_json(report)};
  std::string text;
  for (const std::string& change : report.changes) text += printable(change) + '\n';
  return {text + printable(report.changes.empty() ? given.from + " is up to date" : "Updated " + given.from)};
}

Result run_inspect(const Options& given, const CallOptions& call, Spool& spool) {
  const std::filesystem::path path = spool.input(given.from, call);
  // A model that is not packed has to be read in any case.
  const bool values = given.values.value_or(given.json || !is_bundle(path));
  const std::string json = inspect(path, call, {given.bases(), values, given.values.value_or(true)});
  return {given.json ? json : describe_inspection(json, given.tensors, values)};
}

}  // namespace

void add_pack(CLI::App& app) {
  const auto [command, options] =
      add_command(app, "pack", "Compress a model folder, or one file, into a bundle", run_pack);
  command->add_option("SRC", options->from, "A model folder, a bundle, one file, or - for standard input")->required();
  add_destination(command, options, "Where the bundle goes, or -; it must not exist",
                  "Turn SRC into the bundle, a file at a time; not with --base");
  add_repeatable(command, "--only", "GLOB", options->only, "Compress only tensors whose name matches; may be repeated");
  add_base(command, options, "Store differences from this model or bundle, which unpacking and loading then need");
  add_repeatable(command, "--source-base", "BASE", options->source_base_paths,
                 "The base of a SRC that is a delta, if it has moved; may be repeated for a chain");
  command->add_flag("--share", options->share,
                    "Store a tensor that is in several files once; those files then need each other");
  command->add_option_function<std::string>(
      "--revision",
      [](const std::string&) {
        throw CLI::ValidationError("--revision", "names on the Hub need the Python package's welter command");
      },
      "A branch, tag or commit of a model on the Hugging Face Hub");
}

void add_unpack(CLI::App& app) {
  const auto [command, options] = add_command(app, "unpack", "Restore every byte of a bundle", run_unpack);
  command->add_option("BUNDLE", options->from, "A bundle, one packed file, or - for standard input")->required();
  CLI::Option* in_place = add_destination(command, options, "Where the original goes, or -; it must not exist",
                                          "Turn BUNDLE into the original, a file at a time");
  add_repeatable(command, "--only", "GLOB", options->only,
                 "Restore only the files or tensors that match; may be repeated");
  add_base(command, options);
  command->add_flag("--salvage", options->salvage, "Restore what is intact, list the rest, and then exit with 1");
  in_place->excludes("--only", "--salvage");
}

void add_verify(CLI::App& app) {
  const auto [command, options] = add_command(app, "verify", "Decode a bundle and check every checksum", run_verify);
  command->add_option("BUNDLE", options->from, "A bundle, one packed file, or -")->required();
  command->add_option("--against", options->against, "Also compare with the original, byte for byte")->type_name("SRC");
  add_base(command, options);
}

void add_update(CLI::App& app) {
  const auto [command, options] =
      add_command(app, "update", "Accept a bundle's edited, added and removed side files", run_update);
  command->add_option("BUNDLE", options->from, "A bundle's folder")->required();
}

void add_inspect(CLI::App& app) {
  const auto [command, options] =
      add_command(app, "inspect", "Describe a bundle, or what packing a model would save", run_inspect);
  command->add_option("PATH", options->from, "A bundle, a model folder, one file, or -")->required();
  command->add_flag("--tensors", options->tensors, "List every tensor, instead of one line for those of all layers");
  command->add_flag_function(
      "--values,!--no-values", [given = options](std::int64_t count) { given->values = count > 0; },
      "Decode a bundle, for its sizes in memory (default: with --json); or read only its headers");
  add_base(command, options, "A delta's base; or, for a model that is not packed, one to try");
}

}  // namespace welter::cli
