// `verify`.
#include <fmt/core.h>

#include "base/text.hpp"
#include "storage/read/file_names.hpp"
#include "storage/read/original.hpp"

namespace welter {
namespace storage {
namespace {

/// Returns the paths of the original that are not in the bundle, since packing leaves them out.
std::vector<std::string> require_same_files(const StoredBundle& stored, const Original& original, Work& work) {
  if (original.is_folder() == stored.is_single_file()) {
    throw Error(fmt::format("the bundle is of a {}, and {} is not", stored.is_single_file() ? "single file" : "folder",
                            shown(original.path())));
  }
  if (resolved(original.path()) == resolved(stored.path()))
    throw Error(shown(original.path()) + " is the bundle itself, and not an original that could be deleted");
  if (stored.is_single_file()) return {};
  const Listing& listing = original.listing();
  for (const Entry& entry : listing.entries) {
    if (find_entry(stored.entries(), entry.path) == nullptr)
      throw Error(shown(original.path_of(entry.path)) + " is not in the bundle");
  }
  std::vector<std::string> left_out;
  for (const LeftOut& other : listing.left_out) {
    if (find_entry(stored.entries(), other.path) != nullptr) continue;
    work.warn(fmt::format("{} {}, and is not in the bundle", shown(original.path_of(other.path)), other.reason));
    left_out.push_back(other.path);
  }
  for (const std::string& sentence : missing_shards(original.path(), listing.entries)) work.warn(sentence);
  return left_out;
}

void compare(const StoredBundle& stored, const Entry& entry, const Original& against, Work& work) {
  const std::string name = stored.is_single_file() ? against.path().filename().native() : entry.path;
  const std::shared_ptr<const Source> original = against.open(name);
  std::error_code ignored;
  if (entry.storage == Storage::linked && fs::equivalent(against.path_of(name), against.path_of(entry.target), ignored))
    return stored.check_stored_bytes(entry, work);
  const Entry form = stored.stored_form(entry);
  if (original->size() != form.original_bytes) {
    throw Error(fmt::format("{} differs from the bundle: it has {} bytes, not {}", original->name(), original->size(),
                            form.original_bytes));
  }
  if (!gives_same_bytes([&](const Sink& sink) { stored.restore(entry, sink, work); }, *original)) {
    throw Error(original->name() + " differs from the bundle, which is itself sound");
  }
  if (form.storage == Storage::tensors || !is_named_safetensors(name)) return;
  const auto cause = failure_of([&] {
    const std::vector<std::byte> preamble = read_preamble(*original);
    parse_header(preamble, original->size() - preamble.size());
  });
  if (cause)
    work.warn(fmt::format("{} is restored exactly, but cannot be read as safetensors: {}", original->name(), *cause));
}

}  // namespace
}  // namespace storage

Report verify(const std::filesystem::path& bundle, const std::optional<std::filesystem::path>& against,
              const CallOptions& call, const Bases& bases) {
  using namespace welter::storage;
  refuse_partly_packed(bundle);
  const StoredBundle stored(bundle, bases);
  Work work(call, total_original_bytes(stored.entries()));
  std::vector<const Entry*> files;
  for (const Entry& entry : stored.entries()) {
    if (entry.storage == Storage::folder || stored.passes_over(entry, work)) continue;
    stored.require_restorable(entry, work);
    files.push_back(&entry);
  }
  std::optional<Original> original;
  std::vector<std::string> left_out;
  if (against) {
    original.emplace(*against, Reach::for_copy);
    left_out = require_same_files(stored, *original, work);
    original->open_bases(stored.finder());
  }
  stored.finder().require_all_used();
  stored.warn_of_unlisted(work);
  for (const Entry* entry : files) {
    stored.require_base_hash(*entry, work);
    if (original) {
      compare(stored, *entry, *original, work);
    } else if (entry->storage == Storage::linked) {
      stored.check_stored_bytes(*entry, work);
    } else {
      stored.restore(*entry, discard, work);
    }
  }
  work.advance(0);
  Report report = stored.report(work);
  report.left_out = std::move(left_out);
  return report;
}

}  // namespace welter
