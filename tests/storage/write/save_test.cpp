#include <gtest/gtest.h>

#include <set>

#include "storage/write/save.hpp"
#include "support/checkpoints.hpp"

namespace welter::testing {
namespace {

namespace fs = std::filesystem;

class Save : public ::testing::Test {
 protected:
  Save() { fs::create_directory(out); }

  static std::string weights_of(std::uint64_t step) {
    return safetensors_of({{"w", {"BF16", {200, 128}}, tuned(weights(25'600), step)}});
  }

  Report save(const fs::path& to, std::uint64_t step, const SaveOptions& options,
              const std::string& name = "model.safetensors") const {
    write_file(staged / name, weights_of(step));
    write_file(staged / "config.json", "{}");
    fs::create_directories(to);
    return save_files(staged, to, {}, options);
  }

  static bool holds(const fs::path& path, std::uint64_t step) {
    const TensorReader reader(path);
    ByteVector values(51'200);
    reader.read(reader.find("w"), values);
    return values == tuned(weights(25'600), step);
  }

  static std::string names_in(const fs::path& path) {
    std::string names;
    for (const fs::path& child : std::set<fs::path>(fs::directory_iterator(path), {}))
      names += child.filename().native() + ' ';
    return names;
  }

  TemporaryFolder folder;
  const fs::path staged = folder / "staged";
  const fs::path out = folder / "out";
};

TEST_F(Save, TouchesOnlyItsOwnFilesAndLeavesNoManifestWithOrdinaryWeights) {
  const std::string data(2 << 20, 'd');
  write_file(out / "data.bin", data);
  write_file(out / "checkpoint/model.safetensors", weights_of(1));
  save(out, 1, {.pack = true});
  EXPECT_EQ(verify(out).files.size(), 2);
  EXPECT_TRUE(read_file(out / "data.bin") == data && !is_bundle(out / "checkpoint/model.safetensors"));
  EXPECT_EQ(update(out).left_out, (std::vector<std::string>{"checkpoint", "data.bin"}));
  EXPECT_TRUE(holds(out, 1));
  save(out, 2, {});
  EXPECT_EQ(names_in(out), "checkpoint config.json data.bin model.safetensors ");
  EXPECT_TRUE(read_file(out / "model.safetensors") == weights_of(2) && read_file(out / "config.json") == "{}");
}

TEST_F(Save, WorksOverABundleThatLacksFilesOrHasADamagedManifest) {
  for (const bool is_packed : {false, true}) {
    save(out, 1, {.pack = true}, "old.safetensors");
    fs::remove(out / "old.safetensors");
    save(out, 2, {.pack = is_packed});
    EXPECT_TRUE(holds(out, 2));
    write_file(out / "welter.manifest", "damaged");
    save(out, 3, {.pack = is_packed});
    EXPECT_TRUE(holds(out, 3));
    EXPECT_EQ(is_bundle(out), is_packed);
  }
}

TEST_F(Save, KeepsTheBundleAroundAComponentWhole) {
  for (const std::string part : {"unet", "vae"}) save(out / part, 1, {});
  pack_in_place(out);
  for (const bool is_packed : {false, true}) {
    save(out / "vae", 2, {.removed = {"model.safetensors"}, .pack = is_packed}, "new.safetensors");
    EXPECT_EQ(names_in(out / "vae"), "config.json new.safetensors ");
    EXPECT_TRUE(verify(out).warnings.empty());
    EXPECT_TRUE(holds(out / "vae", 2) && holds(out / "unet", 1));
  }
  save(out / "checkpoint", 3, {.pack = true});
  EXPECT_EQ(verify(out).files.size(), 4);
  verify(out / "checkpoint");
}

TEST_F(Save, KeepsPermissionsAndNeverWritesThroughALink) {
  write_file(folder / "blob", "{\"old\": 1}");
  fs::create_symlink(folder / "blob", out / "config.json");
  write_file(out / "old.safetensors", weights_of(1));
  for (const std::string name : {"config.json", "old.safetensors"}) fs::permissions(out / name, fs::perms{0600});
  for (const bool is_packed : {true, false}) {
    save(out, 2, {.removed = {"old.safetensors"}, .pack = is_packed});
    for (const fs::directory_entry& file : fs::directory_iterator(out))
      EXPECT_EQ(file.symlink_status().permissions(), fs::perms{0600}) << file.path();
  }
  EXPECT_EQ(read_file(folder / "blob"), "{\"old\": 1}");
  EXPECT_FAILS(save(out, 2, {.removed = {"../blob"}}), "is not a path inside");
}

TEST_F(Save, TakesABaseAroundOrInsideTheFolderButNoneThatItWouldReplace) {
  save(out, 1, {.pack = true});
  EXPECT_NE(save(out / "step", 2, {.pack = true, .bases = {out}}).base_sha256, "");
  for (const fs::path& base : {out, out / "step"})
    EXPECT_FAILS(save(out, 3, {.pack = true, .bases = {base}}), "saving here would replace");
  save(out / "start", 4, {});
  save(folder / "other", 5, {.pack = true, .bases = {out / "start"}});
  EXPECT_TRUE(holds(out, 1) && holds(out / "step", 2) && holds(folder / "other", 5));
  save(out, 6, {.pack = true, .bases = {out / "start"}});
  EXPECT_TRUE(holds(out, 6));
}

TEST_F(Save, AnOrdinarySaveOverABundleWithoutWelterIsReadAsItIs) {
  save(out, 1, {.pack = true});
  write_file(out / "model.safetensors", weights_of(2));
  EXPECT_TRUE(holds(out, 2));
}

}  // namespace
}  // namespace welter::testing
