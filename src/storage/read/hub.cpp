#include "storage/read/hub.hpp"

#include <algorithm>
#include <cstdlib>

namespace welter::storage {
namespace {

constexpr std::string_view kModelPrefix = "models--";
constexpr std::size_t kCommitDigits = 40;

std::string replace_first(std::string text, std::string_view from, std::string_view to) {
  const std::size_t at = text.find(from);
  return at == std::string::npos ? text : text.replace(at, from.size(), to);
}

bool is_commit(const std::string& name) {
  return name.size() == kCommitDigits && name.find_first_not_of("0123456789abcdef") == std::string::npos;
}

}  // namespace

fs::path hub_cache() {
  const auto variable = [](const char* name) {
    return std::string(std::getenv(name) != nullptr ? std::getenv(name) : "");
  };
  for (const auto& [name, rest] : {std::pair("HF_HUB_CACHE", ""),
                                   {"HUGGINGFACE_HUB_CACHE", ""},
                                   {"HF_HOME", "/hub"},
                                   {"XDG_CACHE_HOME", "/huggingface/hub"}}) {
    const std::string value = variable(name);
    if (!value.empty()) return (value.starts_with("~/") ? variable("HOME") + value.substr(1) : value) + rest;
  }
  return variable("HOME") + "/.cache/huggingface/hub";
}

std::optional<HubSnapshot> HubSnapshot::around(const fs::path& path) {
  for (fs::path revision = path; revision.has_relative_path(); revision = revision.parent_path()) {
    const fs::path repository = revision.parent_path().parent_path();
    const std::string folder = repository.filename();
    if (!is_commit(revision.filename()) || revision.parent_path().filename() != "snapshots" ||
        !folder.starts_with(kModelPrefix)) {
      continue;
    }
    return HubSnapshot{repository.parent_path(), replace_first(folder.substr(kModelPrefix.size()), "--", "/") + '@' +
                                                     path.lexically_relative(revision.parent_path()).native()};
  }
  return std::nullopt;
}

fs::path HubSnapshot::path() const {
  const std::size_t at = std::min(name.find('@'), name.size());
  return cache / (std::string(kModelPrefix) + replace_first(name.substr(0, at), "/", "--")) / "snapshots" /
         name.substr(std::min(at + 1, name.size()));
}

bool is_hub_blob(const fs::path& path) {
  return path.parent_path().filename() == "blobs" && is_present(path.parent_path().parent_path() / "snapshots");
}

bool is_in_hub_snapshot(const fs::path& path) { return HubSnapshot::around(path).has_value(); }

}  // namespace welter::storage
