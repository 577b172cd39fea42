#include <gtest/gtest.h>

#include "storage/codec/dispatch.hpp"
#include "storage/format/blob.hpp"
#include "storage/format/manifest.hpp"
#include "storage/write/lone_blob.hpp"
#include "support/checkpoints.hpp"

namespace welter::testing {
namespace {

namespace fs = std::filesystem;

class Damage : public ::testing::Test {
 protected:
  Damage() {
    write_file(folder / "source/model.safetensors", safetensors_of(tensors));
    write_file(folder / "source/config.json", R"({"model_type": "llama"})");
    write_file(folder / "source/sub/vocab.txt", "one\ntwo\nthree\n");
    write_file(folder / "source/extra.bin", std::string(1 << 20, 'w') + "end");
    pack(folder / "source", packed);
  }

  /// Reading must fail, or give the right bytes.
  bool reads_wrong_bytes(const fs::path& path) const {
    bool is_wrong = false;
    failure_of([&] {
      const TensorReader reader(path);
      is_wrong = reader.tensors().size() != tensors.size();
      for (const TestTensor& tensor : tensors) {
        ByteVector out(tensor.data.size());
        failure_of([&] {
          reader.read(reader.find(tensor.name), out, {.device = Device::cpu(), .threads = 1});
          is_wrong = is_wrong || out != tensor.data;
        });
      }
    });
    return is_wrong;
  }

  void replace_manifest(const storage::Entries& entries) const {
    write_manifest(storage::Manifest{entries},
                   [&](std::uint64_t, Bytes bytes) { write_file(packed / "welter.manifest", text_of(bytes)); });
  }

  /// Sets a field of a record's trailer, counted from the end, and mends the checksum.
  static void set_trailer_field(const fs::path& path, std::size_t from_end, std::uint32_t value) {
    std::string bytes = read_file(path);
    char* end = bytes.data() + bytes.size();
    std::memcpy(end - from_end, &value, sizeof(value));
    const std::size_t covered = integer_at<std::uint32_t>(reinterpret_cast<std::byte*>(end - 28)) + 12;
    const std::uint64_t checksum = codec::checksum(bytes_of({end - 16 - covered, covered}));
    std::memcpy(end - 16, &checksum, sizeof(checksum));
    write_file(path, bytes);
  }

  const std::vector<TestTensor> tensors = small_tensors();
  TemporaryFolder folder;
  const fs::path packed = folder / "packed";
  const fs::path shard = packed / "model.safetensors";
  const CallOptions one_thread = {.threads = 1};
};

TEST_F(Damage, TenThousandFlipsAndTruncationsAreEachReported) {
  const std::vector<fs::path> files = {shard,
                                       shard,
                                       shard,
                                       shard,
                                       packed / "welter.manifest",
                                       packed / "config.json",
                                       packed / "sub/vocab.txt",
                                       packed / "extra.bin"};
  std::mt19937_64 random(6);
  for (int trial = 0; trial < 10'000; ++trial) {
    const fs::path& file = files[random() % files.size()];
    const std::string sound = read_file(file);
    std::string damaged = sound;
    const std::size_t at = random() % sound.size();
    if (trial % 4 == 0) {
      damaged.resize(at);
    } else {
      damaged[at] = static_cast<char>(damaged[at] ^ 1 << random() % 8);
    }
    write_file(file, damaged);
    SCOPED_TRACE(file.filename().native() + " at " + std::to_string(at));
    EXPECT_FAILS(verify(packed, {}, one_thread), file.filename().native() + " is damaged");
    ASSERT_FALSE(reads_wrong_bytes(packed));
    if (trial % 100 < 2) {
      EXPECT_FAILS(unpack(packed, folder / "restored"), "is damaged");
      ASSERT_EQ(folder.entries(), 2);
    }
    write_file(file, sound);
  }
  verify(packed, folder / "source");
}

TEST_F(Damage, EveryByteOfAPackedFileIsCovered) {
  for (const fs::path& file : {shard, packed / "extra.bin"}) {
    const std::string sound = read_file(file);
    std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
    for (std::size_t at = 0; at < sound.size(); ++at) {
      const auto put = [&](int byte) {
        stream.seekp(static_cast<std::streamoff>(at)).put(static_cast<char>(byte)).flush();
      };
      put(sound[at] ^ 1 << at % 8);
      EXPECT_FAILS(verify(file, {}, one_thread), "is damaged") << at;
      put(sound[at]);
    }
  }
}

TEST_F(Damage, AMissingFileIsNamed) {
  fs::remove(packed / "sub/vocab.txt");
  EXPECT_FAILS(verify(packed), "sub/vocab.txt is missing");
  fs::rename(shard, folder / "moved");
  EXPECT_FAILS(TensorReader{packed}, "model.safetensors is missing");
  fs::rename(folder / "moved", shard);
  fs::remove(packed / "welter.manifest");
  EXPECT_FAILS(verify(packed), "welter.manifest is missing");
  EXPECT_FAILS(TensorReader{packed}, "welter.manifest is missing");
}

TEST_F(Damage, AShardOfAnotherModelIsNoticed) {
  storage::Entries manifest = storage::read_manifest(InputFile(packed / "welter.manifest")).entries;
  std::vector<TestTensor> other = tensors;
  other[1].data[0] ^= std::byte{1};
  write_file(folder / "other", safetensors_of(other));
  fs::remove(shard);
  // Its size alone must not be what gives it away.
  std::ranges::find(manifest, "model.safetensors", &storage::Entry::path)->stored_bytes =
      pack(folder / "other", shard).stored_bytes;
  replace_manifest(manifest);
  EXPECT_FAILS(verify(packed), "not the file that the manifest lists");
  EXPECT_FAILS(TensorReader{packed}, "not the file that the manifest lists");
}

TEST_F(Damage, IsNotPackedAgain) {
  std::string bytes = read_file(shard);
  for (const std::size_t at : {bytes.size() / 2, bytes.find(text_of(tensors.back().data)), bytes.size() - 40}) {
    bytes[at] ^= 1;
    write_file(shard, bytes);
    bytes[at] ^= 1;
    const std::string damaged = read_file(shard);
    EXPECT_FAILS(pack(packed, folder / "again"), "model.safetensors is damaged");
    EXPECT_FAILS(unpack_in_place(packed), "model.safetensors is damaged");
    EXPECT_TRUE(read_file(shard) == damaged);
  }
  fs::remove(shard);
  EXPECT_FAILS(pack(packed, folder / "again"), "model.safetensors is missing");
}

TEST_F(Damage, NoPathLeadsOutOfTheDestination) {
  for (const std::string& path : std::vector<std::string>{"../out",
                                                          "sub/../../out",
                                                          folder / "out",
                                                          "",
                                                          ".",
                                                          "..",
                                                          "a//b",
                                                          "a/",
                                                          {"a\0b", 3},
                                                          std::string(5000, 'a')}) {
    replace_manifest({{path, storage::Storage::folder}});
    EXPECT_FAILS(unpack(packed, folder / "restored"), "unsafe path");
    EXPECT_EQ(folder.entries(), 2);
  }
  replace_manifest({{"sub", storage::Storage::folder}, {"sub", storage::Storage::folder}});
  EXPECT_FAILS(verify(packed), "paths repeat");
}

TEST_F(Damage, HugeDeclaredSizesAreRefused) {
  replace_manifest({{"config.json", storage::Storage::copied, false, 1ULL << 60, 1ULL << 60}});
  EXPECT_FAILS(verify(packed), "past the limit");
  set_trailer_field(shard, 24, 0xffffffff);
  EXPECT_FAILS(verify(shard), "past the limit");
}

TEST_F(Damage, ANewerVersionSaysToUpgrade) {
  set_trailer_field(shard, 20, 4);
  EXPECT_FAILS(verify(shard), "version 4, and this release reads up to 3: upgrade");
  set_trailer_field(packed / "welter.manifest", 20, 5);
  EXPECT_FAILS(TensorReader{packed}, "version 5, and this release reads up to 3: upgrade");

  ByteVector blob = storage::write_blob_header({{{"F32", {0}}, {}}});
  blob[8] = std::byte{4};
  const std::uint64_t checksum = codec::checksum(std::span(blob).first(blob.size() - 8));
  std::memcpy(&blob[blob.size() - 8], &checksum, 8);
  EXPECT_FAILS(decode_blob(blob, {}), "upgrade");
}

}  // namespace
}  // namespace welter::testing
