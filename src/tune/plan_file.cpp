// Plans, and reports of tuning, as JSON.
#include "tune/plan_file.hpp"

#include <fmt/core.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <set>

#include "base/file.hpp"
#include "base/json.hpp"
#include "base/text.hpp"
#include "tune/tune.hpp"
#include "weights/schedule/launch_config.hpp"
#include "welter/bundle.hpp"

namespace welter {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

/// Version 2 adds `first_tokens`. A plan that does not use it is written as version 1, which every release reads.
constexpr int kPlanVersion = 2;
constexpr std::uint64_t kMostPlanBytes = 4 << 20;
constexpr int kMostDepth = 8;
constexpr std::size_t kMostFields = 32;
constexpr std::int32_t kMostCount = 1 << 30;

constexpr std::pair<const char*, std::int32_t Schedule::*> kCounts[] = {
    {"tile_rows", &Schedule::tile_rows}, {"tile_tokens", &Schedule::tile_tokens},
    {"split", &Schedule::split},         {"stages", &Schedule::stages},
    {"blocks", &Schedule::blocks},       {"activation_stages", &Schedule::activation_stages}};

/// An object of the file, whose errors say where they are.
class Fields {
 public:
  Fields(const Json& json, std::string place) : json_(json), place_(std::move(place)) {
    if (!json.is_object()) throw Error(fmt::format("{} must be an object", place_.empty() ? "the top level" : place_));
  }

  [[noreturn]] void fail(std::string_view name, std::string_view problem) const {
    throw Error(fmt::format("{} {}", place_of(name), problem));
  }

  std::int32_t count(const char* name, std::int32_t least, std::int32_t most) {
    const Json& value = take(name);
    if (!value.is_number_unsigned() || value < least || value.get<std::uint64_t>() > static_cast<unsigned>(most)) {
      fail(name, fmt::format("must be a whole number from {} to {}", least, most));
    }
    return value.get<std::int32_t>();
  }

  bool flag(const char* name) {
    if (!take(name).is_boolean()) fail(name, "must be true or false");
    return take(name).get<bool>();
  }

  std::string text(const char* name) {
    if (!take(name).is_string()) fail(name, "must be a string");
    return take(name).get<std::string>();
  }

  template <class Value>
  Value parsed(const char* name, Value (*parse)(std::string_view)) {
    const std::string value = text(name);
    try {
      return parse(value);
    } catch (const Error& error) {
      fail(name, fmt::format("is wrong: {}", error.what()));
    }
  }

  std::vector<Fields> list(const char* name) {
    if (!take(name).is_array()) fail(name, "must be a list");
    std::vector<Fields> items;
    for (const Json& item : take(name)) items.emplace_back(item, fmt::format("{}[{}]", place_of(name), items.size()));
    return items;
  }

  /// A misspelt field would otherwise be ignored.
  void refuse_others() const {
    for (const auto& field : json_.items()) {
      if (!taken_.contains(field.key())) fail(field.key(), "is not a field here");
    }
  }

  [[nodiscard]] bool has(const char* name) const { return json_.contains(name); }
  [[nodiscard]] const std::string& place() const { return place_; }

 private:
  [[nodiscard]] std::string place_of(std::string_view name) const {
    return fmt::format("{}{}{}", place_, place_.empty() ? "" : ".", name);
  }

  const Json& take(const char* name) {
    if (!has(name)) fail(name, "is missing");
    return json_[*taken_.insert(name).first];
  }

  const Json& json_;
  std::string place_;
  std::set<std::string> taken_;
};

Choice read_choice(Fields& fields, const PlanKey& key) {
  Choice choice{{.pipeline = fields.parsed("pipeline", parse_pipeline)}};
  Schedule& schedule = choice.schedule;
  if (!pipeline_applies(key.layout, schedule.pipeline)) fields.fail("pipeline", "needs the huffman layout");
  if (schedule.pipeline != Pipeline::direct) {
    choice.decode_multiprocessors = fields.count("decode_multiprocessors", 0, kMostCount);
  }
  if (schedule.pipeline == Pipeline::full_decode) return choice;

  schedule.kernel = fields.parsed("kernel", parse_kernel);
  for (const auto& [name, member] : kCounts) schedule.*member = fields.count(name, 0, kMostCount);
  schedule.multicast = fields.flag("multicast");
  // Whether the rings fit depends on each matrix's values, so that is left to `Plan::find`.
  if (const auto objection = objection_to({key.layout, 0, key.out_features, key.in_features}, schedule)) {
    throw Error(fmt::format("in {}, {}", fields.place(), *objection));
  }
  return choice;
}

/// A bucket's first and last count.
std::pair<std::int32_t, std::int32_t> read_range(Fields& bucket, int version) {
  const std::int32_t last = bucket.count("tokens", 1, kMostCount);
  if (bucket.has("first_tokens")) {
    if (version < 2) bucket.fail("first_tokens", "needs version 2");
    return {bucket.count("first_tokens", 1, last), last};
  }
  if (!std::has_single_bit<std::uint32_t>(last)) {
    bucket.fail("tokens", "must be a power of two, unless first_tokens is given too");
  }
  return {last / 2 + 1, last};
}

Plan plan_of(const Json& json) {
  Fields top(json, "");
  const int version = top.count("version", 1, kMostCount);
  if (version > kPlanVersion) {
    top.fail("version", fmt::format("is {}, and this release reads up to {}: upgrade Welter", version, kPlanVersion));
  }
  Plan plan{top.text("gpu")};
  // For each layout and shape, this maps the last count of each range to its first.
  std::map<PlanKey, std::map<std::int32_t, std::int32_t>> ranges;
  for (Fields& bucket : top.list("buckets")) {
    const auto [first, last] = read_range(bucket, version);
    for (Fields& entry : bucket.list("matrices")) {
      const PlanKey matrices{1, entry.parsed("layout", parse_layout), entry.count("out_features", 1, kMaxFeatures),
                             entry.count("in_features", 1, kMaxFeatures)};
      auto& taken = ranges[matrices];
      if (const auto next = taken.lower_bound(first); next != taken.end() && next->second <= last) {
        throw Error(fmt::format("{} repeats the layout and shape of an earlier entry for {} tokens", entry.place(),
                                std::max(first, next->second)));
      }
      taken[last] = first;
      plan.choices[matrices.between(first, last)] = read_choice(entry, matrices);
      entry.refuse_others();
    }
    bucket.refuse_others();
  }
  top.refuse_others();
  return plan;
}

Json parse_json(const std::string& text) {
  std::vector<std::set<std::string>> names(kMostDepth + 2);  // These are the keys of the open object at each depth.
  return Json::parse(text, [&](int depth, Json::parse_event_t event, const Json& value) {
    if (depth > kMostDepth) throw Error("it is nested too deeply");
    if (event == Json::parse_event_t::object_start) names[depth + 1].clear();
    if (event != Json::parse_event_t::key) return true;
    const auto name = value.get<std::string>();
    if (!names[depth].insert(name).second) throw Error(fmt::format("{} is given twice in one object", name));
    if (names[depth].size() > kMostFields) throw Error(fmt::format("an object has over {} fields", kMostFields));
    return true;
  });
}

Json json_of(const PlanKey& key, const Choice& choice) {
  const Schedule& schedule = choice.schedule;
  Json json;
  json["layout"] = layout_name(key.layout);
  json["out_features"] = key.out_features;
  json["in_features"] = key.in_features;
  json["pipeline"] = pipeline_name(schedule.pipeline, key.layout);
  if (schedule.pipeline != Pipeline::direct) json["decode_multiprocessors"] = choice.decode_multiprocessors;
  if (schedule.pipeline == Pipeline::full_decode) return json;
  json["kernel"] = kernel_name(schedule.kernel);
  for (const auto& [name, member] : kCounts) json[name] = schedule.*member;
  json["multicast"] = schedule.multicast;
  return json;
}

std::string text_of(const Plan& plan) {
  std::map<std::pair<std::int64_t, std::int64_t>, Json> by_range;
  int version = 1;
  for (const auto& [key, choice] : plan.choices) {
    Json& bucket = by_range[{key.tokens, key.first_tokens}];
    if (key.first_tokens != 0) {
      bucket["first_tokens"] = key.first_tokens;
      version = kPlanVersion;
    }
    bucket["tokens"] = key.tokens;
    bucket["matrices"].push_back(json_of(key, choice));
  }
  Json buckets = Json::array();
  for (auto& [range, bucket] : by_range) buckets.push_back(std::move(bucket));
  return Json{{"version", version}, {"gpu", plan.gpu}, {"buckets", buckets}}.dump(2) + '\n';
}

std::optional<std::filesystem::path> user_cache() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  if (cache != nullptr && cache[0] == '/') return cache;
  const char* home = std::getenv("HOME");
  if (home != nullptr && home[0] != '\0') return std::filesystem::path(home) / ".cache";
  return std::nullopt;
}

}  // namespace

Plan read_plan(const fs::path& path) {
  const InputFile file(path);
  const auto invalid = [&](std::string_view cause) {
    constexpr std::size_t kLongestCause = 400;
    return Error(fmt::format("{} is not a valid plan: {}", file.name(), printable(cause.substr(0, kLongestCause))));
  };
  if (file.size() > kMostPlanBytes) throw invalid(fmt::format("it is over {} MiB", kMostPlanBytes >> 20));
  std::string text(file.size(), '\0');
  file.read(0, std::as_writable_bytes(std::span(text)));
  try {
    return plan_of(parse_json(text));
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    throw invalid(message.substr(message.find(' ') + 1));  // The message starts with the JSON library's own label.
  } catch (const Error& error) {
    throw invalid(error.what());
  }
}

void write_plan(const Plan& plan, const fs::path& path) {
  const std::string text = text_of(plan);
  std::error_code failure;
  // A symbolic link is followed, so that it stays a link.
  const fs::path target = weakly_canonical(absolute(path), failure);
  if (!failure) create_directories(target.parent_path(), failure);
  if (failure) throw_system_error("write", path, failure.value());

  const fs::path temporary = fmt::format("{}.{}.tmp", target.native(), syscall(SYS_gettid));
  try {
    create_file(temporary, path, is_present(target) ? Permissions::for_replacing(target) : Permissions(),
                [&](const Sink& sink) { sink(0, std::as_bytes(std::span(text))); });
    if (std::rename(temporary.c_str(), target.c_str()) != 0) throw_system_error("write", path);
  } catch (const Error&) {
    remove(temporary, failure);
    throw;
  }
}

std::filesystem::path cache_folder() {
  const auto cache = user_cache();
  if (!cache) throw Error("there is no cache folder for plans: set HOME or XDG_CACHE_HOME, or name a file");
  return *cache / "welter";
}

std::filesystem::path cached_plan_path(const GpuProperties& gpu) {
  std::string name = gpu.name;
  std::ranges::replace_if(
      name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '-');
  return cache_folder() / "plans" / (name + ".json");
}

Plan load_plan(const GpuProperties& gpu, const std::optional<std::filesystem::path>& path,
               const std::function<void(const std::string&)>& warn) {
  std::error_code unreachable;
  if (!path && !(user_cache() && exists(cached_plan_path(gpu), unreachable))) return {gpu.name};
  const std::filesystem::path file = path ? *path : cached_plan_path(gpu);
  Plan plan = read_plan(file);
  if (plan.gpu == gpu.name) return plan;
  warn(fmt::format("ignoring the plan {}: it was tuned on {}, and this is {}", shown(file), in_quotes(plan.gpu),
                   in_quotes(gpu.name)));
  return {gpu.name};
}

std::string describe(const PlanKey& key) {
  return fmt::format("{} {}x{}", layout_name(key.layout), key.out_features, key.in_features);
}

std::string describe(const Choice& choice, Layout layout) {
  std::string schedule = describe(choice.schedule, layout);
  if (choice.decode_multiprocessors == 0) return schedule;
  return fmt::format("{}, ahead on {} SMs", schedule, choice.decode_multiprocessors);
}

std::string to_json(const TuneReport& report) {
  Json steps = Json::array();
  for (const TunedStep& step : report.steps) {
    Json& json = steps.emplace_back();
    json["tokens"] = step.tokens;
    json["untuned_seconds"] = step.untuned_seconds;
    json["tuned_seconds"] = step.tuned_seconds;
    json["trials"] = step.trials;
    json["converged"] = step.converged;
    json["choices"] = Json::object();
    for (const auto& [key, choice] : step.choices) json["choices"][describe(key)] = describe(choice, key.layout);
  }
  return json_text({{"plan", report.plan.native()}, {"seconds", report.seconds}, {"steps", steps}});
}

}  // namespace welter
