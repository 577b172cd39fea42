#include <gtest/gtest.h>
#include <sys/stat.h>

#include "support/checkpoints.hpp"

namespace welter::testing {
namespace {

namespace fs = std::filesystem;

class Pack : public ::testing::Test {
 protected:
  /// Returns the bytes stored.
  std::uint64_t round_trip(const std::string& original, const std::vector<std::string>& only = {}) {
    fs::remove(packed);
    fs::remove(restored);
    write_file(source, original);
    const Report report = pack(source, packed, {}, {.only = only});
    EXPECT_EQ(report.stored_bytes, fs::file_size(packed));
    verify(packed, source);
    unpack(packed, restored);
    EXPECT_TRUE(read_file(restored) == original);
    return report.stored_bytes;
  }

  std::string blob_names() const {
    const TensorReader reader(packed);
    std::string names;
    for (const TensorEntry& tensor : reader.tensors()) names += tensor.is_blob ? tensor.name + ' ' : "";
    return names;
  }

  void write_model() const { write_file(source / "model.safetensors", safetensors_of(small_tensors())); }

  TemporaryFolder folder;
  const fs::path source = folder / "source";
  const fs::path packed = folder / "packed";
  const fs::path restored = folder / "restored";
};

TEST_F(Pack, RandomCheckpointsRoundTrip) {
  const std::vector<std::pair<std::string, std::uint32_t>> dtypes = {{"BF16", 2},    {"F16", 2}, {"F32", 4},
                                                                     {"F8_E4M3", 1}, {"U8", 1},  {"I32", 4}};
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    std::vector<TestTensor> tensors;
    for (std::uint64_t left = random() % 12; left > 0; --left) {
      const auto& [dtype, bytes] = dtypes[random() % dtypes.size()];
      const std::uint64_t count = random() % (std::uint64_t{2} << random() % 19);
      TestTensor tensor = {"", {dtype, {count}}, odd_floats(count * bytes, bytes, random())};
      if (!tensors.empty() && random() % 4 == 0) tensor = tensors[random() % tensors.size()];
      tensor.name = std::to_string(left);
      tensors.push_back(tensor);
    }
    round_trip(safetensors_of(tensors));
  }
}

TEST_F(Pack, GivesTheSameBytesOnAnyNumberOfThreads) {
  std::vector<TestTensor> tensors = small_tensors();
  tensors.insert(tensors.begin() + 2, {"large", {"BF16", {3'000'001}}, weights(3'000'001)});
  write_file(source, safetensors_of(tensors));
  pack(source, packed, {.threads = 1});
  for (const int threads : {2, 7}) {
    const fs::path again = folder / std::to_string(threads);
    pack(source, again, {.threads = threads});
    EXPECT_TRUE(read_file(again) == read_file(packed));
  }
}

TEST_F(Pack, StoresIdenticalTensorsOnceAndNearlyIdenticalOnesApart) {
  const TestTensor first = {"first", {"F16", {5000}}, noise(10'000)};
  TestTensor nearly = {"nearly", first.type, first.data};
  nearly.data.back() ^= std::byte{1};
  const std::uint64_t stored =
      round_trip(safetensors_of({first, nearly, {"a", first.type, nearly.data}, {"b", first.type, first.data}}));
  EXPECT_GT(stored, 20'000);
  EXPECT_LT(stored, 21'500);
}

TEST_F(Pack, NothingGrowsPastTheStatedBound) {
  // The bound also allows the compressed header, which here is under a quarter of the header.
  for (const auto& [count, bytes] : {std::pair(20'000, 1), {2000, 1024}, {300, 20'000}, {3, (1 << 20) + 1}}) {
    std::vector<TestTensor> tensors(count);
    for (int at = 0; at < count; ++at)
      tensors[at] = {std::to_string(at), {"F8_E5M2", {static_cast<std::uint64_t>(bytes)}}, noise(bytes, at)};
    const std::string original = safetensors_of(tensors);
    const std::uint64_t header_bytes = original.size() - std::size_t{1} * count * bytes;
    EXPECT_LE(round_trip(original), original.size() + original.size() / 1000 + header_bytes / 4 + 4096) << bytes;
  }
  for (const std::size_t bytes : {0, 1, 5000, 3 << 20}) {
    EXPECT_LE(round_trip(std::string(text_of(noise(bytes)))), bytes + bytes / 1000 + 4096);
  }
}

TEST_F(Pack, OnlyCompressesTheChosenTensors) {
  const std::string original = safetensors_of(small_tensors());
  round_trip(original);
  EXPECT_EQ(blob_names(), "mlp.up head ids ");
  round_trip(original, {"mlp.*", "i?s"});
  EXPECT_EQ(blob_names(), "mlp.up ids ");
  EXPECT_FAILS(pack(source, folder / "none", {}, {.only = {"mlp"}}), "no tensor's name matches \"mlp\"");
}

TEST_F(Pack, WrapsATensorThatLooksLikeABlob) {
  const Bytes mark = bytes_of("\x89WELTERB");
  round_trip(safetensors_of({{"other", {"U8", {8}}, noise(8)}, {"decoy", {"U8", {8}}, {mark.begin(), mark.end()}}}),
             {"other"});
  EXPECT_EQ(blob_names(), "decoy ");
}

TEST_F(Pack, StoresAFileThatUsesTheIndexTensorsNameAsOpaqueBytes) {
  round_trip(safetensors_of({{std::string(storage::kIndexTensorName), {"U8", {8}}, noise(8)}}));
  EXPECT_FAILS(TensorReader{packed}, "has no tensors");
}

TEST_F(Pack, KeepsAFoldersShape) {
  write_model();
  write_file(source / "config.json", "{}");
  write_file(source / "docs/config.json", "{}");
  write_file(source / "odd \xff\n name", "x");
  write_file(source / "pytorch_model.bin", std::string(1 << 20, 'w'));
  write_file(source / "run.sh", "#!/bin/sh");
  fs::permissions(source / "run.sh", fs::perms::owner_exec, fs::perm_options::add);
  fs::create_directories(source / "empty/emptier");
  fs::create_directory_symlink("docs", source / "linked");

  std::string storages;
  for (const FileReport& file : pack(source.native() + '/', packed.native() + '/').files)
    storages += file.storage + ' ';
  EXPECT_EQ(storages, "edited copied copied tensors copied opaque copied ");
  unpack(packed, restored);
  verify(packed, restored);
  verify(packed, source);
  EXPECT_EQ(read_file(restored / "config.json"), "{}");
  EXPECT_TRUE(fs::is_directory(restored / "empty/emptier"));
  EXPECT_FALSE(fs::is_symlink(restored / "linked"));
  EXPECT_NE(fs::status(restored / "run.sh").permissions() & fs::perms::owner_exec, fs::perms::none);
}

TEST_F(Pack, RefusesWithTheCauseAndTouchesNothing) {
  EXPECT_FAILS(pack(source, packed), "No such file");
  write_model();
  pack(source, packed);
  EXPECT_FAILS(pack(source, packed), "already exists");
  EXPECT_FAILS(unpack(packed, source), "already exists");
  EXPECT_FAILS(verify(packed, packed), "is the bundle itself");
  EXPECT_FAILS(unpack_in_place(source), "not a bundle");
  EXPECT_FAILS(pack(source, source / "a/b"), "inside the source");
  EXPECT_FAILS(unpack(packed, packed / "out"), "inside the source");
  EXPECT_FAILS(unpack(source, restored), "not a bundle");
  EXPECT_FAILS(unpack(source / "model.safetensors", restored), "not a packed file");
  EXPECT_FAILS(pack(source, ""), "empty");
  EXPECT_FAILS(pack(source, folder / std::string(300, 'n')), "name too long");
  EXPECT_FAILS(pack(source, packed / "model.safetensors/out"), "Not a directory");
  fs::create_directory_symlink("source", folder / "alias");
  EXPECT_FAILS(pack(source, folder / "alias/out"), "inside the source");
  fs::create_symlink("nowhere", folder / "dangling");
  EXPECT_FAILS(pack(source, folder / "dangling"), "already exists");
  EXPECT_EQ(folder.entries(), 4);
  verify(packed, source);
}

TEST_F(Pack, RefusesWhatIsNotAFileOrAFolder) {
  write_model();
  const fs::path odd = source / "odd";
  fs::create_symlink("nowhere", source / "odd.safetensors");
  EXPECT_FAILS(pack(source, packed), "cannot follow the link");
  fs::remove(source / "odd.safetensors");
  fs::create_directory_symlink(".", odd);
  EXPECT_FAILS(pack(source, packed), "a link to a folder that holds it");
  fs::remove(odd);
  ASSERT_EQ(mkfifo(odd.c_str(), 0600), 0);
  EXPECT_FAILS(pack(source, packed), "not a regular file");
  EXPECT_FAILS(pack(odd, packed), "not a regular file");
}

/// Runs `action` when the call first reports progress.
CallOptions call_that(const std::function<void()>& action) {
  return {.threads = 1, .progress = [action, has_run = false](std::uint64_t, std::uint64_t) mutable {
            if (!std::exchange(has_run, true)) action();
            return true;
          }};
}

TEST_F(Pack, CancelledAtAnyPointLeavesNothing) {
  write_model();
  write_file(source / "large.safetensors", safetensors_of({{"w", {"BF16", {2'000'000}}, weights(2'000'000)}}));
  for (int calls = 0; !fs::exists(packed); ++calls) {
    ASSERT_EQ(folder.entries(), 1);
    int left = calls;
    failure_of([&] { pack(source, packed, {.threads = 3, .progress = [&](auto, auto) { return left-- > 0; }}); });
    ASSERT_NE(left < 0, fs::exists(packed));
  }
  EXPECT_THROW(unpack(packed, restored, {.progress = [](auto, auto) { return false; }}), Cancelled);
  EXPECT_EQ(folder.entries(), 2);
}

TEST_F(Pack, NeverReplacesADestinationThatAppearsMeanwhile) {
  write_model();
  EXPECT_FAILS(pack(source, packed, call_that([&] { fs::create_directory(packed); })), "already exists");
  EXPECT_TRUE(fs::is_empty(packed));
}

TEST_F(Pack, RefusesASecondWriterOfOneDestination) {
  write_model();
  pack(source, packed, call_that([&] { EXPECT_FAILS(pack(source, packed), "being written by another"); }));
  verify(packed, source);
}

TEST_F(Pack, NoticesASourceThatChangesUnderIt) {
  write_model();
  const auto append = [&] { std::ofstream(source / "model.safetensors", std::ios::app) << 'x'; };
  EXPECT_FAILS(pack(source, packed, call_that(append)), "changed while it was being read");
  EXPECT_EQ(folder.entries(), 1);
}

TEST_F(Pack, ProgressRisesToTheTotal) {
  write_model();
  write_file(source / "config.json", "{}");
  std::vector<std::uint64_t> reported;
  const CallOptions call = {
      .progress = [&](std::uint64_t done, std::uint64_t) { return reported.push_back(done), true; }};
  const std::uint64_t total = pack(source, packed, call).original_bytes;
  EXPECT_TRUE(std::ranges::is_sorted(reported));
  EXPECT_EQ(reported.back(), total);
}

TEST_F(Pack, VerifyNamesEachDifferenceFromTheOriginal) {
  write_model();
  write_file(source / "notes", "abc");
  pack(source, packed);
  write_file(source / "notes", "abd");
  EXPECT_FAILS(verify(packed, source), "notes differs");
  write_file(source / "notes", "abcd");
  EXPECT_FAILS(verify(packed, source), "it has 4 bytes, not 3");
  fs::rename(source / "notes", source / "other");
  EXPECT_FAILS(verify(packed, source), "other is not in the bundle");
  fs::remove(source / "other");
  EXPECT_FAILS(verify(packed, source), "notes: No such file");
  write_file(packed / "unlisted", "");
  EXPECT_EQ(verify(packed).warnings.size(), 1);
}

}  // namespace
}  // namespace welter::testing
