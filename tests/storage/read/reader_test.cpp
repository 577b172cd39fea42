#include <thread>

#include "storage/write/lone_blob.hpp"
#include "support/checkpoints.hpp"
#include "support/on_device.hpp"

namespace welter::testing {
namespace {

class Reader : public OnEachDevice {
 protected:
  /// What `decode` writes, `misalignment` bytes into memory on the device. It must write nothing around that.
  ByteVector decoded(std::size_t bytes, const std::function<void(std::span<std::byte>)>& decode,
                     std::size_t misalignment = 0) {
    const std::ptrdiff_t guard = 16 + static_cast<std::ptrdiff_t>(misalignment);
    constexpr std::byte kFill{0xa5};
    const OnQueue memory(ByteVector(bytes + 2 * guard, kFill), queue);
    decode(memory.span().subspan(guard, bytes));
    const ByteVector all = memory.download();
    EXPECT_EQ(std::count(all.begin(), all.begin() + guard, kFill) + std::count(all.end() - guard, all.end(), kFill),
              2 * guard);
    return {all.begin() + guard, all.end() - guard};
  }

  ByteVector read(const TensorReader& reader, const std::string& name, std::size_t misalignment = 0) {
    const std::size_t tensor = reader.find(name);
    return decoded(
        reader.tensors()[tensor].type.bytes(), [&](auto out) { reader.read(tensor, out, queue); }, misalignment);
  }

  TensorReader packed_reader(const std::vector<TestTensor>& tensors, const std::vector<std::string>& only = {}) {
    std::filesystem::remove(packed);
    write_file(source, safetensors_of(tensors));
    pack(source, packed, {}, {.only = only});
    return TensorReader(packed);
  }

  TemporaryFolder folder;
  const std::filesystem::path source = folder / "source";
  const std::filesystem::path packed = folder / "packed";
};

ByteVector blob_of(const TensorType& type, const ByteVector& data) {
  ByteVector blob(max_blob_bytes(type));
  blob.resize(encode_blob(type, data, blob));
  return blob;
}

TEST_P(Reader, GivesEveryKindOfTensorPackedOrNot) {
  const std::vector<TestTensor> tensors = small_tensors();
  for (const TensorReader& reader : {packed_reader(tensors), TensorReader(source)}) {
    ASSERT_EQ(reader.tensors().size(), tensors.size());
    for (const TestTensor& tensor : tensors) {
      EXPECT_EQ(reader.tensors()[reader.find(tensor.name)].type, tensor.type);
      for (const std::size_t misalignment : {0, 1})
        EXPECT_TRUE(read(reader, tensor.name, misalignment) == tensor.data) << tensor.name;
    }
  }
}

TEST_P(Reader, GivesFloatsOfEveryCharacter) {
  std::vector<TestTensor> tensors;
  for (std::uint64_t seed = 0; seed < 120; ++seed) {
    const std::uint32_t bytes = 1U << seed % 3;
    const std::uint64_t count = 5000 + seed * seed * 5;
    tensors.push_back({std::to_string(seed),
                       {std::array{"F8_E4M3", "F16", "F32"}[seed % 3], {count}},
                       odd_floats(count * bytes, bytes, seed)});
  }
  const TensorReader reader = packed_reader(tensors);
  for (const TestTensor& tensor : tensors) EXPECT_TRUE(read(reader, tensor.name) == tensor.data) << tensor.name;
}

TEST_P(Reader, GivesAnyRangeOfRows) {
  constexpr std::uint64_t kRowBytes = 2002;
  const TestTensor tensor = {"w", {"BF16", {2000, kRowBytes / 2}}, weights(1000 * kRowBytes)};
  const TestTensor flag = {"flag", {"U8", {3}}, noise(3)};
  for (const TensorReader& reader :
       {packed_reader({flag, tensor}), packed_reader({flag, tensor}, {"flag"}), TensorReader(source)}) {
    for (const auto& range : {std::pair(0, 2000), {0, 1}, {523, 1}, {2, 1900}, {1, 1900}, {1999, 1}, {2000, 0}}) {
      const auto begin = tensor.data.begin() + range.first * std::ptrdiff_t{kRowBytes};
      const ByteVector rows(begin, begin + range.second * std::ptrdiff_t{kRowBytes});
      EXPECT_TRUE(decoded(rows.size(), [&](auto out) { reader.read_rows(1, range.first, range.second, out, queue); }) ==
                  rows)
          << range.first;
    }
    EXPECT_FAILS(reader.read_rows(1, 1, -1, {}, queue), "does not have");
    EXPECT_FAILS(reader.read(1, {}, queue), "must have 4004000 bytes");
    EXPECT_FAILS(reader.read(2, {}, queue), "there is no tensor 2");
  }
}

TEST_P(Reader, GivesSeveralTensorsEndToEnd) {
  const std::vector<TestTensor> tensors = {{"long", {"BF16", {700'001}}, weights(700'001)},
                                           {"flag", {"U8", {3}}, noise(3)},
                                           {"plain", {"BF16", {9000}}, weights(9000, 2)},
                                           {"empty", {"BF16", {0}}, {}},
                                           {"short", {"BF16", {40'000}}, weights(40'000, 3)}};
  const std::vector<std::size_t> order = {4, 0, 2, 3, 4, 1, 0};
  for (const TensorReader& reader : {packed_reader(tensors, {"flag", "plain"}), TensorReader(source)}) {
    ByteVector expected;
    std::vector<std::size_t> indices;
    for (const std::size_t at : order) {
      ByteWriter(expected).append(tensors[at].data);
      indices.push_back(reader.find(tensors[at].name));
    }
    EXPECT_TRUE(decoded(expected.size(), [&](auto out) { reader.read_together(indices, out, queue); }) == expected);
    EXPECT_FAILS(reader.read_together(indices, {}, queue), "must have");
  }
}

TEST_P(Reader, DecodesABlobOfMoreBatchesThanAreInFlight) {
  // Chunks of each codec, in a cycle that no batch is a multiple of.
  constexpr std::size_t kChunk = 1 << 20;
  const std::vector<ByteVector> chunks = {weights(kChunk / 2), noise(kChunk), weights(kChunk / 2, 2, "pruned"),
                                          ByteVector(kChunk), weights(kChunk / 2, 3, "quiet-rows")};
  ByteVector data;
  for (std::size_t chunk = 0; chunk < 131; ++chunk) ByteWriter(data).append(chunks[chunk % chunks.size()]);
  data.resize(data.size() - 1002);
  const ByteVector blob = blob_of({"BF16", {data.size() / 2}}, data);
  EXPECT_TRUE(decoded(data.size(), [&](auto out) { decode_blob(blob, out, queue); }) == data);
}

TEST_P(Reader, GivesEveryKindOfDifferenceThroughAChain) {
  constexpr std::uint64_t kRowValues = 576;
  std::vector<TestTensor> tensors = {{"matrix", {"BF16", {2000, kRowValues}}, weights(2000 * kRowValues)},
                                     {"grown", {"BF16", {1000, kRowValues}}, weights(1000 * kRowValues, 2)},
                                     {"frozen", {"BF16", {9000}}, weights(9000, 3)},
                                     {"from fp8", {"BF16", {300, 256}}, through_fp8(weights(76'800), 256, 128, 128)}};
  const std::size_t first_odd = tensors.size();
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    const std::uint64_t count = 5000 + seed * seed * 51;
    tensors.push_back({std::to_string(seed),
                       {std::array{"F8_E4M3", "F16", "F32"}[seed % 3], {count}},
                       odd_floats(count << seed % 3, 1U << seed % 3, seed)});
  }
  Bases bases;
  for (int step = 0; step < 3; ++step) {
    write_file(source, safetensors_of(tensors));
    const std::filesystem::path bundle = folder / std::to_string(step);
    pack(source, bundle, {}, {.bases = bases});
    bases = {bundle};
    const TensorReader reader(bundle);
    for (const TestTensor& tensor : tensors) {
      for (const std::size_t misalignment : {0, 1}) {
        EXPECT_TRUE(read(reader, tensor.name, misalignment) == tensor.data) << tensor.name << " at step " << step;
      }
    }
    const auto rows = std::span(tensors[0].data).subspan(2 * kRowValues * 7, 2 * kRowValues * 1900);
    EXPECT_TRUE(
        std::ranges::equal(decoded(rows.size(), [&](auto out) { reader.read_rows(0, 7, 1900, out, queue); }), rows));

    for (const int index : {0, 1}) tensors[index].data = tuned(tensors[index].data, step, 3e-4F, kRowValues);
    ByteWriter(tensors[1].data).append(weights(kRowValues, 9));
    ++tensors[1].type.shape[0];
    for (std::uint64_t seed = 0; seed < 30; ++seed) {
      ByteVector& data = tensors[first_odd + seed].data;
      data = stepped(data, 1U << seed % 3, 1 + seed % 4, seed + step, 1 + seed * seed);
    }
  }
}

TEST_P(Reader, ReportsDamageAndThenStillWorks) {
  const std::vector<TestTensor> tensors = {{"bad", {"BF16", {2'000'000}}, weights(2'000'000)}, small_tensors()[0]};
  const TensorReader reader = packed_reader(tensors);
  std::fstream(packed, std::ios::in | std::ios::out | std::ios::binary).seekp(2'000'000) << "damage";
  EXPECT_FAILS(read(reader, "bad"), "\"bad\" in " + packed.native() + " is damaged");
  EXPECT_TRUE(read(reader, tensors[1].name) == tensors[1].data);
}

TEST_P(Reader, ServesSeveralThreadsAtOnce) {
  const TestTensor tensor = {"w", {"BF16", {1'500'000}}, weights(1'500'000)};
  const TensorReader reader = packed_reader({tensor});
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) thread = std::jthread([&] { EXPECT_TRUE(read(reader, "w") == tensor.data); });
}

WELTER_ON_EACH_DEVICE(Reader);

TEST(Blob, RefusesBuffersOfTheWrongSize) {
  ByteVector room(10);
  EXPECT_FAILS(encode_blob({"F32", {2}}, noise(7), room), "has 8 bytes, not 7");
  EXPECT_FAILS(encode_blob({"F32", {2}}, noise(8), room), "needs room");
  EXPECT_FAILS(decode_blob(blob_of({"F32", {}}, noise(4)), room), "must have 4 bytes");
  decode_blob(blob_of({"F32", {3, 0}}, {}), {});
}

TEST(Components, OpenTogetherOrAlone) {
  const TemporaryFolder folder;
  for (const std::string component : {"unet", "vae"})
    write_file(folder / ("source/" + component + "/model.safetensors"), safetensors_of(small_tensors()));
  pack(folder / "source", folder / "packed");
  EXPECT_FAILS(static_cast<void>(TensorReader(folder / "packed").find("ids")), "several files");
  const TensorReader alone(folder / "packed/vae");
  EXPECT_EQ(alone.tensors()[alone.find("ids")].file, "model.safetensors");
}

}  // namespace
}  // namespace welter::testing
