#include "storage/read/journal.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <set>

#include "base/text.hpp"
#include "base/work.hpp"
#include "storage/format/index.hpp"
#include "storage/format/limits.hpp"

namespace welter::storage {
namespace {

constexpr std::string_view kJournalName = ".welter-journal";
constexpr std::string_view kJournalMagic = "\x89WELTERJ";

/// When a file was last written, or 0 if it is not there.
std::uint64_t stamp_of(const fs::path& path) {
  struct stat status = {};
  return lstat(path.c_str(), &status) == 0 ? status.st_mtim.tv_sec * 1'000'000'000ULL + status.st_mtim.tv_nsec : 0;
}

void take_steps(const fs::path& journal, std::span<const JournalStep> steps) {
  std::set<fs::path> folders;
  for (const JournalStep& step : steps) {
    if (step.next.empty()) {
      remove_file(step.path);
    } else if (std::rename(step.next.c_str(), step.path.c_str()) != 0) {
      throw_system_error("replace", step.path);
    }
    if (is_present(step.path.parent_path())) folders.insert(step.path.parent_path());
  }
  for (const fs::path& folder : folders) sync_folder(folder);
  remove_file(journal);
}

/// None if something else has written one of the files since, because that is newer than the journal; or if a new file
/// has been deleted.
std::vector<JournalStep> steps_left(const fs::path& root, const Source& journal) {
  std::vector<std::byte> payload;
  read_record(kJournalMagic, journal, payload);
  // A journal may have come with a download, so it may change nothing outside its folder.
  const auto is_safe = [&](std::string_view name) {
    return stays_inside(name) && is_inside((root / name).parent_path(), root);
  };
  std::vector<JournalStep> steps;
  for (ByteReader in(payload); in.remaining() > 0;) {
    const std::string_view name = in.read_text();
    const std::string_view next = in.read_text();
    const auto old_stamp = in.read<std::uint64_t>();
    const auto new_stamp = in.read<std::uint64_t>();
    if (!is_safe(name) || (!next.empty() && !is_safe(next))) return {};
    const std::uint64_t stamp = stamp_of(root / name);
    const bool is_waiting = next.empty() ? stamp != 0 : stamp_of(root / next) != 0;
    if (stamp != (is_waiting ? old_stamp : new_stamp)) return {};
    if (is_waiting) steps.push_back({root / name, next.empty() ? fs::path() : root / next});
  }
  return steps;
}

}  // namespace

void run_journal(const fs::path& root, const fs::path& scratch, std::span<const JournalStep> steps,
                 const std::function<void()>& on_committed) {
  std::vector<std::byte> payload;
  ByteWriter out(payload);
  for (const JournalStep& step : steps) {
    out.write_text(step.path.lexically_relative(root).native());
    out.write_text(step.next.empty() ? "" : step.next.lexically_relative(root).native());
    out.write<std::uint64_t>(stamp_of(step.path));
    out.write<std::uint64_t>(stamp_of(step.next));
  }
  const fs::path journal = root / kJournalName;
  create_file(scratch, journal, {.mode = 0600},
              [&](const Sink& sink) { write_record(kJournalMagic, kFormatVersion, payload, 0, sink); });
  // Readers wait for this lock, so they do not repeat steps that are under way.
  const Descriptor lock(scratch, O_RDWR, "open");
  flock(lock.get(), LOCK_EX);
  if (std::rename(scratch.c_str(), journal.c_str()) != 0) throw_system_error("write", journal);
  on_committed();
  sync_folder(root);
  take_steps(journal, steps);
}

void finish_journal_in(const fs::path& folder) {
  const fs::path journal = folder / kJournalName;
  // Another user's is not ours to obey. A bundle's manifest then refuses the mix of files.
  struct stat status = {};
  if (lstat(journal.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_uid != geteuid()) return;
  const auto failure = failure_of([&] {
    const Descriptor lock(journal, O_RDWR, "open");
    flock(lock.get(), LOCK_EX);
    if (fstat(lock.get(), &status) != 0 || status.st_nlink == 0) return;
    take_steps(journal, naming_damage(shown(journal), [&] { return steps_left(folder, InputFile(journal)); }));
  });
  if (failure && is_present(journal))
    throw Error("a save to " + shown(folder) + " was interrupted, and cannot be finished: " + *failure);
}

void finish_journals_around(const fs::path& path) {
  std::error_code unreachable;
  // A file may be a link into the Hub's cache, and it is the link that a save replaces.
  const fs::path whole = fs::absolute(path, unreachable);
  fs::path folder =
      fs::weakly_canonical(fs::is_directory(whole, unreachable) ? whole : whole.parent_path(), unreachable);
  for (; folder.has_relative_path(); folder = folder.parent_path()) finish_journal_in(folder);
}

}  // namespace welter::storage
