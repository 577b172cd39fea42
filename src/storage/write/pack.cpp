#include "storage/write/pack.hpp"

#include "storage/write/manifest_edit.hpp"
#include "storage/write/packer.hpp"
#include "storage/write/staging.hpp"

namespace welter {
namespace storage {
namespace {

/// Each link lets the bundle load from the link's folder. A hard link never becomes a symbolic one, which would need
/// its target.
void add_link(const Entry& entry, Staging& staging, Work& work) {
  if (entry.link == Link::symbolic && staging.add_link(entry.path, entry.target, true)) return;
  if (!staging.add_link(entry.path, entry.target, false)) staging.add_copy(entry.path, entry.target, work);
}

}  // namespace

Report rehearse_pack(const fs::path& source, const CallOptions& call, const Bases& bases,
                     const std::function<void(const std::string&, Index)>& on_tensors) {
  Packer packer({source, folder_of(source) / "bundle.welter", {.bases = bases}}, call);
  for (Entry* entry : packer.files()) {
    std::optional<Index> index = packer.add(*entry, [](const Fill& fill) { fill(discard); });
    if (index && !index->is_opaque()) on_tensors(entry->path, std::move(*index));
  }
  packer.finish();
  return packer.report(packer.original().is_folder() ? write_manifest({packer.entries()}, discard) : 0);
}

}  // namespace storage

Report pack(const std::filesystem::path& source, const std::filesystem::path& destination, const CallOptions& call,
            const PackOptions& options) {
  using namespace storage;
  Packer packer({source, destination, options}, call);
  const Original& original = packer.original();
  const auto path_of = [&](const Entry& entry) { return original.path_of(entry.path); };
  Staging staging(source, destination);
  if (original.is_folder()) staging.add_folder("", source);
  for (const Entry& entry : packer.entries()) {
    if (entry.storage == Storage::folder) staging.add_folder(entry.path, path_of(entry));
  }
  for (Entry* entry : packer.files()) {
    packer.add(*entry, [&](const Fill& fill) {
      staging.add_file(original.is_folder() ? entry->path : "", Permissions::for_copy_of(path_of(*entry)), fill);
    });
  }
  for (const Entry& entry : packer.entries()) {
    if (entry.storage == Storage::linked) add_link(entry, staging, packer.work());
  }
  packer.finish();
  std::uint64_t manifest_bytes = 0;
  if (original.is_folder()) {
    staging.add_file(std::string(kManifestName), permissions_for_manifest(packer.entries(), path_of),
                     [&](const Sink& sink) { manifest_bytes = write_manifest({packer.entries()}, sink); });
  }
  staging.publish();
  return packer.report(manifest_bytes);
}

}  // namespace welter
