// `unpack` and `verify`, which differ only in where the restored bytes go.
#include <fmt/core.h>

#include <algorithm>

#include "bundle/staging.hpp"
#include "bundle/stored_bundle.hpp"
#include "bundle/text.hpp"
#include "bundle/walk.hpp"

namespace welter {
namespace bundle {
namespace {

void require_same_files(const StoredBundle& stored, const fs::path& original) {
  if (is_folder(original) == stored.is_single_file()) {
    throw Error(fmt::format("the bundle is of a {}, and {} is not", stored.is_single_file() ? "single file" : "folder",
                            shown(original)));
  }
  if (stored.is_single_file()) return;
  for (const Entry& entry : list_folder(original)) {
    if (!std::ranges::binary_search(stored.entries(), entry.path, {}, &Entry::path)) {
      throw Error(shown(original / entry.path) + " is not in the bundle");
    }
  }
}

void compare(const StoredBundle& stored, const Entry& entry, const InputFile& original, Work& work) {
  if (original.size() != entry.original_bytes) {
    throw Error(fmt::format("{} differs from the bundle: it has {} bytes, not {}", original.name(), original.size(),
                            entry.original_bytes));
  }
  // Damage outranks a difference, and a copied file's checksum is known only at its end.
  std::atomic<bool> differs = false;
  stored.restore(
      entry,
      [&](std::uint64_t offset, Bytes bytes) {
        thread_local std::vector<std::byte> scratch;
        if (codec::text_of(original.view(offset, bytes.size(), scratch)) != codec::text_of(bytes)) differs = true;
      },
      work);
  if (differs) throw Error(original.name() + " differs from the bundle, which is itself sound");
}

}  // namespace
}  // namespace bundle

Report unpack(const std::filesystem::path& bundle, const std::filesystem::path& destination, const Job& job) {
  const bundle::StoredBundle stored(bundle);
  stored.require_complete();
  bundle::Work work(job, total_original_bytes(stored.entries()));
  bundle::Staging staging(bundle, destination);
  stored.warn_of_strays(work);
  if (!stored.is_single_file()) staging.add_folder("");
  for (const bundle::Entry& entry : stored.entries()) {
    if (entry.storage == bundle::Storage::folder) {
      staging.add_folder(entry.path);
    } else {
      staging.add_file(stored.is_single_file() ? "" : entry.path, entry.is_executable,
                       [&](const bundle::Sink& sink) { stored.restore(entry, sink, work); });
    }
  }
  work.advance(0);
  staging.publish();
  return stored.report(work);
}

Report verify(const std::filesystem::path& bundle, const std::optional<std::filesystem::path>& against,
              const Job& job) {
  const bundle::StoredBundle stored(bundle);
  stored.require_complete();
  if (against) bundle::require_same_files(stored, *against);
  bundle::Work work(job, total_original_bytes(stored.entries()));
  stored.warn_of_strays(work);
  for (const bundle::Entry& entry : stored.entries()) {
    if (entry.storage == bundle::Storage::folder) continue;
    if (against) {
      bundle::compare(stored, entry, bundle::InputFile(stored.is_single_file() ? *against : *against / entry.path),
                      work);
    } else {
      stored.restore(entry, bundle::discard, work);
    }
  }
  work.advance(0);
  return stored.report(work);
}

}  // namespace welter
