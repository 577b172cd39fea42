// Packing, unpacking and saving where the system lets it down. The functions at the end stand in for the C library's in
// this whole program.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <map>
#include <set>

#include "storage/write/save.hpp"
#include "support/checkpoints.hpp"

namespace welter::testing {
namespace {

namespace fs = std::filesystem;

struct Faults {
  int calls_until_kill = 0;          ///< Of those that change the disk.
  int without_exclusive_rename = 0;  ///< This and the next are an errno.
  int without_folder_sync = 0;
  bool without_replacing = false;
  bool without_links = false;
  bool spoils_writes = false;
  int writes_until_full = 0;
} faults;

void count_call() {
  if (faults.calls_until_kill > 0 && --faults.calls_until_kill == 0) std::raise(SIGKILL);
}

int fail_with(int cause) {
  errno = cause;
  return -1;
}

std::map<std::string, std::string> contents_of(const fs::path& folder) {
  std::map<std::string, std::string> contents;
  for (const fs::path& path : fs::recursive_directory_iterator(folder)) {
    contents[path.lexically_relative(folder)] = fs::is_directory(path) ? "" : read_file(path);
  }
  return contents;
}

class FileSystem : public ::testing::Test {
 protected:
  FileSystem() {
    write_file(base, safetensors_of(small_tensors()));
    write_model(original);
  }
  ~FileSystem() override { faults = {}; }

  /// With a shared tensor, both kinds of link, opaque bytes and configs.
  void write_model(const fs::path& path) const {
    fs::remove_all(path);
    std::vector<TestTensor> tensors = small_tensors();
    tensors[0].data = tuned(tensors[0].data, 1);
    tensors.push_back(shared);
    write_file(path / "a/model.safetensors", safetensors_of(tensors));
    write_file(path / "b/model.safetensors", safetensors_of({shared}));
    write_file(path / "weights.bin", std::string(1 << 20, 'w'));
    for (const std::string config : {"config.json", "a/config.json", "b/config.json"}) write_file(path / config, "{}");
    fs::create_hard_link(path / "a/model.safetensors", path / "hard.safetensors");
    fs::create_symlink("b/model.safetensors", path / "soft.safetensors");
  }

  /// False if it finishes before that call.
  static bool is_killed_at(int call, const std::function<void()>& action) {
    const pid_t child = fork();
    if (child == 0) {
      faults.calls_until_kill = call;
      const std::string failure = failure_of(action);
      if (failure == "(no error)") _exit(0);
      std::fputs(failure.c_str(), stderr);
      _exit(1);
    }
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_TRUE(status == 0 || WIFSIGNALED(status));
    return WIFSIGNALED(status);
  }

  void pack_model() const { pack_in_place(model, one_thread, {.share = true}); }
  void unpack_model() const { unpack_in_place(model, one_thread); }

  /// Whether it gives the original's files and tensors, in whatever state it is.
  void expect_readable() const {
    const TemporaryFolder scratch;
    pack(model, scratch / "again", one_thread);
    verify(scratch / "again", original, one_thread);
    for (const fs::path& path : {model / "b", model / "b/model.safetensors", model / "hard.safetensors"}) {
      const TensorReader reader(path);
      ByteVector values(shared.data.size());
      reader.read(reader.find("shared"), values, {.device = Device::cpu(), .threads = 1});
      EXPECT_TRUE(values == shared.data);
    }
  }

  const TestTensor shared = {"shared", {"BF16", {30'000}}, weights(30'000, 5)};
  const CallOptions one_thread = {.threads = 1};
  TemporaryFolder folder;
  const fs::path base = folder / "base";
  const fs::path original = folder / "original";
  const fs::path model = folder / "model";
};

TEST_F(FileSystem, TwoHundredKillsOfPackingInPlaceLoseNothing) {
  write_model(model);
  pack_model();
  verify(model, original, one_thread);
  const auto expected = contents_of(model);
  int kills = 0;
  // The first run is killed at each of its calls in turn, and the runs that resume it at random ones.
  std::mt19937 random(1);
  for (int call = 1;; ++call) {
    SCOPED_TRACE(call);
    write_model(model);
    if (!is_killed_at(call, [&] { pack_model(); })) {
      if (kills >= 200) break;
      ASSERT_GT(call, 1);
      call = 0;
      continue;
    }
    expect_readable();
    const auto is_done = [&] { return is_bundle(model) && !fs::exists(model / ".welter-in-place"); };
    for (++kills; !is_done() && is_killed_at(1 + static_cast<int>(random() % 80), [&] { pack_model(); });) ++kills;
    verify(model, original, one_thread);
    // Two names cannot change at once, so a kill between them makes a hard link a file of its own.
    if (fs::hard_link_count(model / "hard.safetensors") == 2) {
      ASSERT_TRUE(contents_of(model) == expected);
    }
  }
  RecordProperty("kills", kills);
}

TEST_F(FileSystem, OneFileKilledAtAnyCallIsTheOriginalOrItsPackedForm) {
  for (int call = 1;; ++call) {
    write_file(model, read_file(original / "a/model.safetensors"));
    if (!is_killed_at(call, [&] { pack_model(); })) break;
    if (!is_bundle(model) || folder.entries() > 3) pack_model();
    verify(model, original / "a/model.safetensors", one_thread);
    ASSERT_EQ(folder.entries(), 3);
  }
}

TEST_F(FileSystem, UnpackingInPlaceThatIsKilledOrFillsTheDiskGoesOnOrBack) {
  for (const bool is_full : {false, true}) {
    for (int call = 1;; ++call) {
      SCOPED_TRACE(call);
      write_model(model);
      pack_model();
      faults.writes_until_full = is_full ? call : 0;
      const bool is_stopped = is_full ? failure_of([&] { unpack_model(); }).ends_with("No space left on device")
                                      : is_killed_at(call, [&] { unpack_model(); });
      faults = {};
      if (is_stopped) {
        expect_readable();
        if (is_bundle(model)) verify(model, original, one_thread);
        if (call % 3 == 0) pack_model(), verify(model, original, one_thread);
        unpack_model();
      }
      ASSERT_TRUE(contents_of(model) == contents_of(original));
      if (is_stopped) continue;
      EXPECT_GT(call, 5);
      EXPECT_EQ(fs::hard_link_count(model / "hard.safetensors"), 2);
      break;
    }
  }
}

TEST_F(FileSystem, APartlyPackedFolderIsNotCalledSoundAndCanBeUnpacked) {
  write_model(model);
  CallOptions call = one_thread;
  call.progress = [&](std::uint64_t, std::uint64_t) { return !is_bundle(model / "a/model.safetensors"); };
  EXPECT_THROW(pack_in_place(model, call), Cancelled);
  EXPECT_FAILS(verify(model), "partly packed");
  EXPECT_FAILS(update(model), "partly packed");
  unpack(model, folder / "other");
  unpack_model();
  EXPECT_TRUE(contents_of(model) == contents_of(original));
  EXPECT_TRUE(contents_of(folder / "other") == contents_of(original));
}

TEST_F(FileSystem, ASaveThatIsKilledOrFillsTheDiskLeavesTheOldWeightsOrTheNew) {
  const TestTensor fresh = {"shared", shared.type, weights(30'000, 6)};
  const auto values_in = [&](const fs::path& path) {
    const TensorReader reader(path);
    ByteVector values(shared.data.size());
    reader.read(reader.find("shared"), values, {.device = Device::cpu(), .threads = 1});
    return values;
  };
  for (const int form : {0, 1, 2, 3}) {
    const bool is_full = form >= 2;
    const auto save = [&] { save_files(folder / "staged", model / "a", one_thread, {.pack = form % 2 == 1}); };
    for (int call = 1;; ++call) {
      SCOPED_TRACE(std::to_string(form) + " at " + std::to_string(call));
      write_model(model);
      pack_model();
      const auto before = contents_of(model);
      write_file(folder / "staged/model.safetensors", safetensors_of({fresh}));
      write_file(folder / "staged/config.json", R"({"new": 1})");
      faults.writes_until_full = is_full ? call : 0;
      const bool is_stopped =
          is_full ? failure_of(save).ends_with("No space left on device") : is_killed_at(call, save);
      faults = {};
      // The other folder shared this tensor with the file that is replaced.
      EXPECT_TRUE(values_in(model / "b") == shared.data);
      EXPECT_TRUE(values_in(model / "hard.safetensors") == shared.data);
      EXPECT_TRUE(values_in(model / "a") == fresh.data || (is_stopped && values_in(model / "a") == shared.data));
      EXPECT_TRUE(!(is_stopped && is_full) || contents_of(model) == before);
      if (is_stopped) continue;
      EXPECT_GT(call, 3);
      EXPECT_TRUE(verify(model).warnings.empty());
      break;
    }
  }
}

TEST_F(FileSystem, AKilledSaveOfShardsLeavesNoMixAndNeverUndoesALaterOne) {
  const auto write_shards = [](const fs::path& path, int count, std::uint64_t seed) {
    for (int shard = 1; shard <= count; ++shard) {
      const TestTensor tensor = {std::to_string(shard), {"BF16", {2000}}, weights(2000, seed)};
      write_file(path / ("m-" + tensor.name + "-of-" + std::to_string(count) + ".safetensors"),
                 safetensors_of({tensor}));
    }
  };
  // The seed that all the shards have, or 0.
  const auto seed_of_model = [&] {
    const TensorReader reader(model);
    std::set<ByteVector> found;
    for (std::size_t tensor = 0; tensor < reader.tensors().size(); ++tensor) {
      ByteVector values(4000);
      reader.read(tensor, values, {.device = Device::cpu(), .threads = 1});
      found.insert(values);
    }
    for (const int seed : {1, 2, 3}) {
      if (reader.omissions().empty() && found == std::set{weights(2000, seed)}) return seed;
    }
    return 0;
  };
  for (int form = 0; form < 8; ++form) {
    const bool is_resharded = (form & 4) != 0;
    SaveOptions options = {.pack = (form & 1) != 0};
    if (is_resharded) options.removed = {"m-1-of-2.safetensors", "m-2-of-2.safetensors"};
    for (int call = 1;; ++call) {
      SCOPED_TRACE(std::to_string(form) + " at " + std::to_string(call));
      fs::remove_all(model);
      write_shards(model, 2, 1);
      if ((form & 2) != 0) pack_model();
      fs::remove_all(folder / "staged");
      write_shards(folder / "staged", is_resharded ? 3 : 2, 2);
      if (!is_killed_at(call, [&] { save_files(folder / "staged", model, one_thread, options); })) {
        EXPECT_EQ(seed_of_model(), 2);
        break;
      }
      if (form == 0 && call % 2 == 0) {
        // A program that does not know Welter saves next. Some clocks tick too slowly to tell its files by themselves.
        write_shards(model, 2, 3);
        for (const std::string name : {"m-1-of-2.safetensors", "m-2-of-2.safetensors"})
          fs::last_write_time(model / name, fs::last_write_time(model / name) + std::chrono::seconds(1));
        EXPECT_EQ(seed_of_model(), 3);
        continue;
      }
      EXPECT_NE(seed_of_model(), 0);
      if (is_bundle(model)) verify(model, {}, one_thread);
    }
  }
}

TEST_F(FileSystem, AFileThatDoesNotReadBackKeepsItsOriginal) {
  write_model(model);
  faults.spoils_writes = true;
  EXPECT_FAILS(pack_in_place(model), "the packed form of");
  EXPECT_TRUE(contents_of(model) == contents_of(original));
  faults = {};
  pack_model();
  const auto packed = contents_of(model);
  faults.spoils_writes = true;
  EXPECT_FAILS(unpack_model(), "the unpacked form of");
  EXPECT_TRUE(contents_of(model) == packed);
}

TEST_F(FileSystem, PackingInPlaceLeavesWhatLinksLeadToAlone) {
  fs::create_symlink(base, original / "outside.safetensors");
  EXPECT_FAILS(pack_in_place(original), "outside.safetensors is a link");
  EXPECT_FAILS(pack_in_place(original / "outside.safetensors"), "is a link");
  EXPECT_FALSE(is_bundle(base));
}

TEST_F(FileSystem, DestinationsWorkWithoutWhatNetworksAndObjectStoresLack) {
  for (const int cause : {EINVAL, ENOSYS, EOPNOTSUPP}) {
    faults = {0, cause, cause, cause == ENOSYS, cause == EOPNOTSUPP};
    for (const fs::path& source : {original, base}) {
      const TemporaryFolder remote;
      pack(source, remote / "packed");
      unpack(remote / "packed", remote / "restored");
      verify(remote / "packed", remote / "restored");
      verify(remote / "packed", source);
      EXPECT_EQ(remote.entries(), 2);
    }
    const CallOptions rival = {
        .progress = [&](std::uint64_t, std::uint64_t) { return write_file(model, "theirs"), true; }};
    EXPECT_FAILS(pack(base, model, rival), "already exists");
    EXPECT_EQ(read_file(model), "theirs");
    fs::remove(model);
  }
}

}  // namespace
}  // namespace welter::testing

using welter::testing::count_call;
using welter::testing::fail_with;
using welter::testing::faults;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's names are reserved.
extern "C" {

ssize_t pwrite(int file, const void* bytes, size_t count, off_t offset) {
  count_call();
  if (faults.writes_until_full > 0 && --faults.writes_until_full == 0) return fail_with(ENOSPC);
  return syscall(SYS_pwrite64, file, bytes, count, offset + (faults.spoils_writes && count > 10'000 ? 1 : 0));
}

int fsync(int file) {
  count_call();
  struct stat status = {};
  const bool is_folder = fstat(file, &status) == 0 && S_ISDIR(status.st_mode);
  // No test here cuts the power, so none has to wait for the disk.
  return is_folder && faults.without_folder_sync != 0 ? fail_with(faults.without_folder_sync) : 0;
}

int renameat2(int from_folder, const char* from, int to_folder, const char* to, unsigned flags) noexcept {
  count_call();
  if (flags != 0 && faults.without_exclusive_rename != 0) return fail_with(faults.without_exclusive_rename);
  const auto result =
      syscall(SYS_renameat2, from_folder, from, to_folder, to, faults.without_replacing ? RENAME_NOREPLACE : flags);
  count_call();
  return static_cast<int>(result);
}

int rename(const char* from, const char* to) noexcept { return renameat2(AT_FDCWD, from, AT_FDCWD, to, 0); }

int link(const char* from, const char* to) noexcept {
  count_call();
  return faults.without_links ? fail_with(EPERM) : linkat(AT_FDCWD, from, AT_FDCWD, to, 0);
}

int symlink(const char* from, const char* to) noexcept {
  return faults.without_links ? fail_with(EPERM) : symlinkat(from, AT_FDCWD, to);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
