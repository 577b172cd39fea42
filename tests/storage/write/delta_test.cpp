#include <gtest/gtest.h>

#include "storage/format/limits.hpp"
#include "support/checkpoints.hpp"

namespace welter::testing {
namespace {

namespace fs = std::filesystem;
using Tensors = std::vector<TestTensor>;

TestTensor matrix(const std::string& name, std::uint64_t rows, std::uint64_t seed) {
  return {name, {"BF16", {rows, 128}}, weights(rows * 128, seed)};
}

Tensors after_training(Tensors tensors, std::uint64_t seed = 1) {
  for (TestTensor& tensor : tensors) {
    if (tensor.type.dtype == "BF16") tensor.data = tuned(tensor.data, seed);
  }
  return tensors;
}

class Delta : public ::testing::Test {
 protected:
  Delta() {
    write_model(base, tensors);
    write_model(source, after_training(tensors));
  }

  static void write_model(const fs::path& path, const Tensors& model) {
    fs::remove_all(path);
    write_file(path / "model.safetensors", safetensors_of(model));
    write_file(path / "config.json", "{}");
  }

  /// The delta's size as a share of a plain bundle's.
  double checked_share(const fs::path& against) {
    fs::remove_all(delta);
    const Report report = pack(source, delta, {}, {.bases = {against}});
    verify(delta, source);
    const TemporaryFolder other;
    return static_cast<double>(report.stored_bytes) / static_cast<double>(pack(source, other / "plain").stored_bytes);
  }

  const Tensors tensors = {matrix("model.embed", 200, 1),
                           matrix("model.up", 100, 2),
                           matrix("model.down", 100, 3),
                           {"model.ids", {"I64", {300}}, noise(2400)},
                           matrix("model.norm", 1, 4)};
  TemporaryFolder folder;
  const fs::path base = folder / "base";
  const fs::path source = folder / "source";
  const fs::path delta = folder / "delta";
  const fs::path restored = folder / "restored";
};

TEST_F(Delta, NamesItsBaseByItsTensorsHoweverTheyAreShardedOrStored) {
  const std::string name = pack(source, delta, {}, {.bases = {base}}).base_sha256;
  EXPECT_EQ(name.size(), 64);
  write_file(folder / "shards/b.safetensors", safetensors_of({tensors[2], tensors[0]}));
  write_file(folder / "shards/a.safetensors", safetensors_of({tensors[4], tensors[1], tensors[3]}));
  pack(folder / "shards", folder / "bundle");
  fs::rename(base / "model.safetensors", folder / "file");
  for (const std::string form : {"shards", "bundle", "file"}) {
    verify(delta, source, {}, {folder / form});
    EXPECT_EQ(pack(source, folder / (form + ".delta"), {}, {.bases = {folder / form}}).base_sha256, name);
  }
}

TEST_F(Delta, AllowsRowsToBeAddedOrDroppedAndTensorsToBeNew) {
  EXPECT_LT(checked_share(base), 0.55);
  Tensors model = after_training(tensors);
  ByteWriter(model[0].data).append(weights(std::size_t{3} * 128, 7));
  model[0].type.shape[0] += 3;
  model[1].data.resize(std::size_t{90} * 256);
  model[1].type.shape[0] = 90;
  model[4].type = {"F16", {128}};
  model.push_back(matrix("score", 8, 8));
  write_model(source, model);
  EXPECT_LT(checked_share(base), 0.6);
}

TEST_F(Delta, FindsTensorsUnderThePrefixThatAHeadAddsOrDrops) {
  for (const std::string prefix : {"", "language_model.model."}) {
    Tensors model = after_training(tensors);
    for (TestTensor& tensor : model) tensor.name = prefix + tensor.name.substr(tensor.name.find('.') + 1);
    write_model(source, model);
    EXPECT_LT(checked_share(base), 0.55) << prefix;
  }
}

TEST_F(Delta, AgainstAStrangerIsAPlainBundleAndSaysSo) {
  write_model(base, {matrix("other", 200, 11)});
  const Report report = pack(source, delta, {}, {.bases = {base}});
  EXPECT_EQ(report.base_sha256, "");
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, "does not need it", report.warnings.at(0));
  EXPECT_EQ(report.stored_bytes, pack(source, folder / "plain").stored_bytes);
}

TEST_F(Delta, FindsABaseThatMovedWithItAndOtherwiseSaysWhereItLooked) {
  fs::create_directory(folder / "moved");
  pack(source, delta, {}, {.bases = {base}});
  fs::rename(delta, folder / "moved/delta");
  fs::rename(base, folder / "moved/base");
  verify(folder / "moved/delta", source);
  verify(folder / "moved/delta/model.safetensors", source / "model.safetensors");
  fs::rename(folder / "moved/base", folder / "elsewhere");
  EXPECT_FAILS(unpack(folder / "moved/delta", restored), "moved/base is not there");
  EXPECT_FAILS(TensorReader{folder / "moved/delta"}, "--base");
  EXPECT_FALSE(fs::exists(restored));
  inspect(folder / "moved/delta", {}, {.values = false});
  unpack(folder / "moved/delta", restored, {}, {.bases = {folder / "elsewhere"}});
  EXPECT_TRUE(read_file(restored / "model.safetensors") == read_file(source / "model.safetensors"));
}

TEST_F(Delta, RefusesAWrongBaseEvenIfTheRightOneIsWhereItWas) {
  pack(source, delta, {}, {.bases = {base}});
  const std::ptrdiff_t entries = folder.entries();
  EXPECT_FAILS(unpack(delta, restored, {}, {.bases = {source}}), "is not the base");
  EXPECT_FAILS(TensorReader(delta, {source}), "is not the base");
  EXPECT_FAILS(inspect(delta, {}, {.bases = {source}, .values = false}), "is not the base");
  EXPECT_FAILS(verify(delta, {}, {}, {folder / "absent"}), "No such file");
  EXPECT_EQ(folder.entries(), entries);
}

TEST_F(Delta, RefusesABaseThatDiffersInOneValuePastItsFirstChunks) {
  Tensors model = {matrix("w", 5000, 1)};
  write_model(base, model);
  write_model(source, after_training(model));
  pack(source, delta, {}, {.bases = {base}});
  model[0].data.back() ^= std::byte{1};
  write_model(folder / "other", model);
  pack(folder / "other", folder / "other.welter");
  fs::remove_all(base);
  // A packed base has its checksums at hand, so it is refused sooner.
  for (const auto& [name, cause] : {std::pair("other", "not of the base"), {"other.welter", "is not the base"}}) {
    const Bases other = {folder / name};
    const std::string message = cause;
    EXPECT_FAILS(unpack(delta, restored, {}, {.bases = other}), message);
    EXPECT_FAILS(verify(delta, {}, {}, other), message);
    EXPECT_FAILS(unpack_to_stream(delta / "model.safetensors", [](auto) {}, {}, {.bases = other}), message);
    EXPECT_FAILS(TensorReader(delta, other).read(0, model[0].data), message);
  }
  EXPECT_FALSE(fs::exists(restored));
}

TEST_F(Delta, RefusesABaseThatReachesIntoItsSource) {
  const fs::path weights = source / "model.safetensors";
  for (const std::string name : {"soft", "hard", "through", "folder"}) fs::create_directory(folder / name);
  fs::create_symlink(weights, folder / "soft/w.safetensors");
  fs::create_hard_link(weights, folder / "hard/w.safetensors");
  fs::create_directory_symlink(source, folder / "folder/inner");
  // This one only passes through the source, and would dangle without it.
  fs::create_directory_symlink(base, source / "way");
  fs::create_symlink(source / "way/model.safetensors", folder / "through/w.safetensors");
  for (const fs::path& reaching :
       {source, weights, folder / "soft", folder / "hard", folder / "folder", folder / "through", folder / "."})
    EXPECT_FAILS(pack(source, delta, {}, {.bases = {reaching}}), "is part of the source") << reaching;
  fs::remove(source / "way");

  pack(base, folder / "backwards", {}, {.bases = {source}});
  EXPECT_FAILS(pack(source, delta, {}, {.bases = {folder / "backwards"}}), "is part of the source");
  EXPECT_FAILS(pack_in_place(source, {}, {.bases = {base}}), "--in-place rules out --base");
  EXPECT_FALSE(fs::exists(delta) || is_bundle(source));
}

TEST_F(Delta, NeedsOnlyTheTensorsThatItUses) {
  write_file(base / "adapter.safetensors", safetensors_of({matrix("lora", 8, 9)}));
  pack(source, delta, {}, {.bases = {base}});
  const std::vector<std::function<void()>> changes = {
      [&] { fs::remove(base / "adapter.safetensors"); },
      [&] { write_file(base / "cut.safetensors", "cut off"); },
      [&] { write_file(base / "a-00001-of-00009.safetensors", safetensors_of({matrix("a", 8, 9)})); },
      [&] { write_model(base / "checkpoint", after_training(tensors, 5)); },
      [&] { pack(source, base / "delta", {}, {.bases = {base}}); },
      [&] { pack(base / "model.safetensors", base / "same.safetensors", {}, {.bases = {base / "checkpoint"}}); },
      [&] { fs::remove(base / "same.safetensors"); },
      // The right tensors are no longer the first under their names.
      [&] {
        fs::create_directory(base / "old"), fs::rename(base / "model.safetensors", base / "old/model.safetensors");
      },
      [&] { write_file(base / "model.safetensors", safetensors_of(after_training(tensors, 6))); },
      [&] { pack_in_place(base); },
      [&] { fs::remove(base / "model.safetensors"), fs::remove(base / "welter.manifest"); },
  };
  for (std::size_t at = 0; at < changes.size(); ++at) {
    changes[at]();
    EXPECT_FAILS(verify(delta, source), "(no error)") << at;
  }
  verify(base / "delta", source);
}

TEST_F(Delta, OutlivesBasesThatBecomeDeltasOfTheirSuccessors) {
  Tensors model = tensors;
  const auto step = [&](std::size_t number) { return folder / std::to_string(number); };
  write_model(step(0), model);
  for (std::size_t number = 0; number < 2 * storage::kMaxChainPacked; ++number) {
    write_model(step(number + 1), model = after_training(model, number));
    pack(step(number), delta, {}, {.bases = {step(number + 1)}});
    fs::remove_all(step(number));
    fs::rename(delta, step(number));
  }
  verify(step(0), base);
}

TEST_F(Delta, IsFlattenedOrMovedToAnotherBaseByPackingIt) {
  pack(source, delta, {}, {.bases = {base}});
  write_model(folder / "other", after_training(tensors, 2));
  fs::rename(base, folder / "moved");
  EXPECT_FAILS(pack(delta, folder / "flat"), "needs the base");
  EXPECT_FAILS(pack_in_place(delta), "would stay one");
  const Bases moved = {folder / "moved"};
  EXPECT_EQ(pack(delta, folder / "flat", {}, {.source_bases = moved}).base_sha256, "");
  EXPECT_NE(pack(delta, folder / "rebased", {}, {.bases = {folder / "other"}, .source_bases = moved}).base_sha256, "");
  verify(folder / "flat", delta, {}, moved);
  fs::remove_all(delta);
  fs::remove_all(moved[0]);
  verify(folder / "rebased", source);
  pack(source, folder / "direct");
  for (const std::string name : {"model.safetensors", "config.json", "welter.manifest"})
    EXPECT_TRUE(read_file(folder / "flat" / name) == read_file(folder / "direct" / name)) << name;
}

TEST_F(Delta, SalvageRestoresWhatDoesNotNeedTheMissingPartOfTheBase) {
  pack(source, delta, {}, {.bases = {base}});
  write_model(base, {tensors[1]});
  EXPECT_FALSE(unpack(delta, restored, {}, {.salvage = true}).losses.empty());
  EXPECT_EQ(read_file(restored / "config.json"), "{}");
  std::string names;
  const TensorReader reader(restored / "model.safetensors.salvaged");
  for (const TensorEntry& tensor : reader.tensors()) names += tensor.name + ' ';
  EXPECT_EQ(names, "model.up model.norm ");
}

TEST_F(Delta, ChainsUpToTheLimit) {
  Tensors model = tensors;
  fs::path last = base;
  for (std::size_t link = 1; link <= storage::kMaxChainPacked; ++link) {
    write_model(source, model = after_training(model, link));
    const fs::path next = folder / std::to_string(link);
    EXPECT_NE(pack(source, next, {}, {.bases = {last}}).base_sha256, "");
    verify(last = next, source);
  }
  EXPECT_FAILS(pack(source, delta, {}, {.bases = {last}}), "limit of 8 deltas");
  fs::rename(folder / "3", folder / "moved");
  EXPECT_FAILS(verify(last), "3 is not there");
  verify(last, source, {}, {folder / "moved"});
  verify(last, source, {}, {folder / "7", folder / "moved", base});
}

TEST_F(Delta, TenThousandFlipsAndCutsOfItAndOfWhatItUsesOfItsBaseAreEachReported) {
  // The bundle has differences, an unchanged tensor, ladders, a shared tensor and a link. Its base is a delta too.
  Tensors model = {matrix("a", 10, 1), matrix("b", 10, 2), matrix("c", 1, 3)};
  const ByteVector first_small = model[2].data;
  write_model(base, model);
  write_model(source, model = after_training(model));
  pack(source, folder / "middle", {}, {.bases = {base}});
  model[0].data = tuned(model[0].data, 2);
  const TestTensor shared = {"d", {"BF16", {320, 128}}, through_fp8(weights(40'960), 128, 128, 128)};
  model.push_back(shared);
  write_model(source, model);
  write_file(source / "other.safetensors", safetensors_of({shared}));
  fs::create_symlink("model.safetensors", source / "link.safetensors");
  pack(source, delta, {}, {.bases = {folder / "middle"}, .share = true});
  ASSERT_LT(fs::file_size(delta / "other.safetensors"), 1000);

  const std::vector<fs::path> files = {delta / "model.safetensors", delta / "model.safetensors",
                                       delta / "other.safetensors", delta / "welter.manifest",
                                       delta / "config.json",       folder / "middle/model.safetensors",
                                       base / "model.safetensors"};
  std::mt19937_64 random(7);
  for (int trial = 0; trial < 10'000; ++trial) {
    const fs::path& file = files[random() % files.size()];
    const std::string sound = read_file(file);
    std::string damaged = sound;
    // The shared tensor would otherwise take nearly all of its file's trials.
    const std::size_t at = random() % (trial % 2 == 0 ? sound.size() : std::min<std::size_t>(sound.size(), 3000));
    if (trial % 8 < 2) {
      damaged.resize(at);
    } else {
      damaged[at] = static_cast<char>(damaged[at] ^ 1 << random() % 8);
    }
    write_file(file, damaged);
    if (file.parent_path() == delta) {
      EXPECT_FAILS(verify(delta, {}, {.threads = 1}), delta.native()) << file << " at " << at;
    } else if (const std::string failure = failure_of([&] { verify(delta, {}, {.threads = 1}); });
               failure != "(no error)") {
      EXPECT_PRED_FORMAT2(::testing::IsSubstring, file.parent_path().native(), failure) << at;
    } else {
      // Only the base's metadata and its small, plain tensor are not used.
      const std::size_t unused = sound.find(text_of(file.parent_path() == base ? first_small : model[2].data));
      EXPECT_TRUE(at < sound.find("]}}") || (at >= unused && at < unused + 256)) << file << " at " << at;
      verify(delta, source);
    }
    write_file(file, sound);
  }
  verify(delta, source);
}

}  // namespace
}  // namespace welter::testing
