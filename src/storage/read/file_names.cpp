#include "storage/read/file_names.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.hpp"
#include "storage/format/limits.hpp"

namespace welter::storage {
namespace {

constexpr std::size_t kMostNamed = 20;

/// A name like `model-00002-of-00004.safetensors`, in parts.
struct Numbered {
  std::string before, after;
  std::size_t digits;
  std::uint64_t number, count;

  static std::optional<Numbered> of(const std::string& path) {
    constexpr std::string_view kDigits = "0123456789";
    constexpr std::size_t kMostDigits = 6;
    const std::size_t of = path.rfind("-of-");
    if (of == std::string::npos || of == 0 || path.find('/', of) != std::string::npos) return std::nullopt;
    const std::size_t first = path.find_last_not_of(kDigits, of - 1) + 1;
    const std::size_t count_digits = std::min(path.find_first_not_of(kDigits, of + 4), path.size()) - of - 4;
    if (std::min(of - first, count_digits) == 0 || std::max(of - first, count_digits) > kMostDigits)
      return std::nullopt;
    return Numbered{path.substr(0, first), path.substr(of), path[first] == '0' ? of - first : 1,
                    std::stoull(path.substr(first)), std::stoull(path.substr(of + 4))};
  }
};

void add_gaps_in_numbering(const Entries& entries, std::set<std::string>& missing) {
  std::map<std::pair<std::string, std::string>, std::vector<Numbered>> series;
  for (const Entry& entry : entries) {
    if (!is_named_as_weights(entry.path)) continue;
    if (const auto name = Numbered::of(entry.path)) series[{name->before, name->after}].push_back(*name);
  }
  for (const auto& [parts, names] : series) {
    std::set<std::uint64_t> numbers;
    for (const Numbered& name : names) numbers.insert(name.number);
    // Some models number their shards from 0, and end either at the count or at one less.
    const std::uint64_t end = names[0].count + (numbers.contains(0) ? 0 : 1);
    for (std::uint64_t number = 1; number < end && missing.size() <= kMostNamed; ++number) {
      if (!numbers.contains(number))
        missing.insert(fmt::format("{}{:0{}}{}", parts.first, number, names[0].digits, parts.second));
    }
  }
}

/// An index that names none of the files that are there was left behind by other weights, and is passed over.
void add_gaps_in_index(const fs::path& folder, const Entries& entries, const Entry& index,
                       std::set<std::string>& missing) {
  if (!is_present(folder / index.path)) return;
  const InputFile file(folder / index.path);
  if (file.size() > kMaxConfigBytes) return;
  std::vector<std::byte> scratch;
  std::set<std::string> named;
  std::string section;
  // Nothing is kept but the files' names.
  const auto note = [&](int depth, nlohmann::json::parse_event_t event, nlohmann::json& value) {
    if (depth == 1 && event == nlohmann::json::parse_event_t::key) section = value.get<std::string>();
    if (event != nlohmann::json::parse_event_t::value) return depth <= 2;
    if (depth == 2 && section == "weight_map" && value.is_string()) named.insert(value.get<std::string>());
    return false;
  };
  std::ignore = nlohmann::json::parse(text_of(file.view(0, file.size(), scratch)), note, false);
  std::vector<std::string> absent;
  for (const std::string& name : named) {
    const std::string path = (fs::path(index.path).parent_path() / name).lexically_normal();
    if (find_entry(entries, path) == nullptr && !is_present(folder / path)) absent.push_back(path);
  }
  const auto is_beside = [&](const Entry& entry) {
    return is_named_as_weights(entry.path) && fs::path(entry.path).parent_path() == fs::path(index.path).parent_path();
  };
  if (absent.size() < named.size() || std::ranges::none_of(entries, is_beside))
    missing.insert(absent.begin(), absent.end());
}

}  // namespace

bool is_named_safetensors(const fs::path& path) { return path.extension() == ".safetensors"; }

bool is_named_as_weights(const fs::path& path) {
  constexpr std::array kExtensions = {".bin",  ".ckpt",      ".gguf", ".h5", ".msgpack", ".npy",         ".npz",
                                      ".onnx", ".onnx_data", ".ot",   ".pt", ".pth",     ".safetensors", ".tflite"};
  return std::ranges::count(kExtensions, path.extension().native()) > 0;
}

bool is_named_config(const fs::path& path) { return path.filename() == "config.json"; }

bool is_named_shard_index(const fs::path& path) {
  return path.extension() == ".json" && path.filename().native().find(".index.") != std::string::npos;
}

std::vector<std::string> missing_shards(const fs::path& folder, const Entries& entries, std::string_view ending) {
  std::set<std::string> missing;
  add_gaps_in_numbering(entries, missing);
  for (const Entry& entry : entries) {
    if (entry.storage != Storage::folder && is_named_shard_index(entry.path))
      add_gaps_in_index(folder, entries, entry, missing);
  }
  std::vector<std::string> sentences;
  for (const std::string& path : missing) {
    if (!path.ends_with(ending) || sentences.size() == kMostNamed) continue;
    sentences.push_back(fmt::format("{} is incomplete: its shard {} is missing", shown(folder), printable(path)));
  }
  return sentences;
}

}  // namespace welter::storage
