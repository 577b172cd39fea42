#include "storage/read/base_places.hpp"

#include <algorithm>

#include "storage/read/hub.hpp"

namespace welter::storage {

fs::path root_of(const Index& index, const fs::path& origin) {
  fs::path root = folder_of(origin) / origin.filename();
  if (index.path.empty()) return root;
  // A link in the bundle may lie elsewhere than its file; but in the Hub's cache, only the link has the right name.
  const auto has_own_path = [&](const fs::path& whole) { return whole.native().ends_with('/' + index.path); };
  if (!has_own_path(root) && has_own_path(resolved(origin))) root = resolved(origin);
  for (auto parts = 1 + std::ranges::count(index.path, '/'); parts > 0; --parts) root = root.parent_path();
  return root;
}

std::vector<BasePlace> places_of_base(const Index& index, const fs::path& origin) {
  std::vector<BasePlace> places;
  if (!index.base) return places;
  const auto add = [&](const fs::path& path, const std::string& hub_name) {
    const fs::path normal = (path / ".").lexically_normal().parent_path();
    if (std::ranges::count(places, normal, &BasePlace::path) == 0) places.push_back({normal, hub_name});
  };
  for (const std::string& place : index.base->places) {
    if (index.seal.version == 2) {
      add(folder_of(root_of(index, origin)) / place, "");
    } else if (place.starts_with(kHubScheme)) {
      const std::string name = place.substr(kHubScheme.size());
      if (const auto own = HubSnapshot::around(folder_of(origin))) add(HubSnapshot{own->cache, name}.path(), name);
      add(HubSnapshot{fs::absolute(hub_cache()), name}.path(), name);
    } else {
      add(folder_of(origin) / place, "");
      if (const fs::path real = resolved(origin); !is_hub_blob(real)) add(real.parent_path() / place, "");
    }
  }
  return places;
}

std::vector<std::string> places_to_store(const fs::path& base, const fs::path& folder) {
  // A link to a folder, such as `latest`, may lead elsewhere tomorrow. A link to a file may be its only telling name.
  const fs::path absolute = is_folder(base) ? resolved(base) : folder_of(base) / base.filename();
  const fs::path from = resolved(folder);
  const std::optional<HubSnapshot> snapshot = HubSnapshot::around(absolute);
  const bool is_in_usual_cache = snapshot && snapshot->cache == resolved(hub_cache());
  const auto top_folder = [](const fs::path& path) { return path.has_relative_path() ? *++path.begin() : fs::path(); };

  std::vector<std::string> places;
  if (!is_in_usual_cache && (top_folder(absolute) == top_folder(from) || !absolute.parent_path().has_relative_path()))
    places.push_back(absolute.lexically_relative(from));
  if (snapshot) places.push_back(std::string(kHubScheme) + snapshot->name);
  return places;
}

}  // namespace welter::storage
