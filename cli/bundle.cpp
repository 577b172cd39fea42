// `welter pack`, `unpack`, `verify` and `inspect`.
#include "welter/bundle.hpp"

#include <fmt/core.h>

#include <memory>

#include "bundle_text.hpp"
#include "commands.hpp"
#include "terminal.hpp"

namespace welter::cli {
namespace {

struct Options {
  std::string from;
  std::string to;
  std::vector<std::string> only;
  int threads = 0;
  bool json = false;
  bool quiet = false;
  bool tensors = false;
};

/// Adds a subcommand with the options that all four share. `run` returns the text for standard output.
std::pair<CLI::App*, Options*> add_command(CLI::App& app, const char* name, const char* description,
                                           const std::function<std::string(const Options&, const Job&)>& run) {
  const auto options = std::make_shared<Options>();
  CLI::App* command = app.add_subcommand(name, description);
  command->add_option("--threads", options->threads, "CPU threads (default: every core, up to 32)")
      ->check(CLI::Range(0, 4096));
  command->add_flag("--json", options->json, "Print the figures as JSON");
  command->add_flag("-q,--quiet", options->quiet, "Show no progress");
  command->callback([name, options, run] {
    std::string text;
    with_terminal_job(name, !options->quiet, [&](Job job) {
      job.threads = options->threads;
      text = run(*options, job);
    });
    print_result(text);
  });
  return {command, options.get()};
}

std::string result(const Options& options, const Report& report, const std::string& done) {
  return options.json ? to_json(report) : fmt::format("{}: {}", printable(done), summary(report));
}

}  // namespace

void add_pack(CLI::App& app) {
  const auto [command, options] = add_command(
      app, "pack", "Compress a model folder, or one file, into a bundle", [](const Options& given, const Job& job) {
        return result(given, pack(given.from, given.to, given.only, job), "Packed " + given.to);
      });
  command->add_option("SRC", options->from, "A model folder, or one file")->required();
  command->add_option("DST", options->to, "Where the bundle goes; it must not exist")->required();
  command->add_option("--only", options->only, "Compress only tensors whose name matches; may be repeated")
      ->type_name("GLOB")
      ->allow_extra_args(false);
}

void add_unpack(CLI::App& app) {
  const auto [command, options] =
      add_command(app, "unpack", "Restore every byte of a bundle", [](const Options& given, const Job& job) {
        return result(given, unpack(given.from, given.to, job), "Unpacked " + given.to);
      });
  command->add_option("BUNDLE", options->from, "A bundle, or one packed file")->required();
  command->add_option("DST", options->to, "Where the original goes; it must not exist")->required();
}

void add_verify(CLI::App& app) {
  const auto against = std::make_shared<std::optional<std::filesystem::path>>();
  const auto [command, options] = add_command(
      app, "verify", "Decode a bundle and check every checksum", [against](const Options& given, const Job& job) {
        return result(given, verify(given.from, *against, job),
                      given.from + (*against ? " is sound, and restores " + against->value().string() + " exactly"
                                             : " is sound"));
      });
  command->add_option("BUNDLE", options->from, "A bundle, or one packed file")->required();
  command
      ->add_option_function<std::string>(
          "--against", [against](const std::string& path) { *against = path; },
          "Also compare with the original, byte for byte")
      ->type_name("SRC");
}

void add_inspect(CLI::App& app) {
  const auto [command, options] = add_command(app, "inspect", "Describe a bundle, or what packing a model would save",
                                              [](const Options& given, const Job& job) {
                                                const std::string json = inspect(given.from, job);
                                                return given.json ? json : describe_inspection(json, given.tensors);
                                              });
  command->add_option("PATH", options->from, "A bundle, a model folder, or one file")->required();
  command->add_flag("--tensors", options->tensors, "List every tensor, instead of one line for those of all layers");
}

}  // namespace welter::cli
