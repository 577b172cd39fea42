#include "storage/read/recognise.hpp"

#include <algorithm>

#include "storage/read/journal.hpp"
#include "storage/read/stored_bundle.hpp"
#include "storage/read/walk.hpp"

namespace welter {

bool is_packed_file(const std::filesystem::path& path) {
  std::error_code ignored;
  // Opening a pipe would disturb its writer.
  bool is_packed = false;
  if (fs::is_regular_file(path, ignored)) failure_of([&] { is_packed = storage::looks_packed(InputFile(path)); });
  return is_packed;
}

bool is_bundle(const std::filesystem::path& path) {
  storage::finish_journals_around(path);
  if (!is_folder(path)) return storage::looks_packed(InputFile(path));
  if (storage::has_manifest(path)) return true;
  if (!storage::part_of_bundle(path)) return false;
  const storage::StoredBundle part(path, {});
  return std::ranges::any_of(part.entries(), [&](const storage::Entry& entry) {
    return part.stored_form(entry).is_packed() && is_packed_file(part.path_of(entry));
  });
}

std::vector<std::filesystem::path> base_places(const std::filesystem::path& bundle) {
  std::vector<std::filesystem::path> paths;
  if (!is_bundle(bundle)) return paths;
  for (const storage::BasePlace& place : storage::StoredBundle(bundle, {}).base_places()) paths.push_back(place.path);
  return paths;
}

}  // namespace welter
