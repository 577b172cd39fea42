#include "storage/fuzz/targets.hpp"

#include <fmt/core.h>

#include <array>
#include <numeric>

#include "base/text.hpp"
#include "storage/codec/dispatch.hpp"
#include "storage/codec/ladder_codec.hpp"
#include "storage/containers/containers.hpp"
#include "storage/format/manifest.hpp"
#include "storage/read/packed_file.hpp"
#include "storage/write/file_packer.hpp"
#include "storage/write/lone_blob.hpp"
#include "support/checkpoints.hpp"
#include "support/warp_decoder.hpp"

namespace welter::testing {
namespace {

using storage::kManifestMagic;

void require(bool holds, const char* otherwise) {
  if (!holds) throw std::logic_error(otherwise);
}

ByteVector copy_of(Bytes bytes) { return {bytes.begin(), bytes.end()}; }
ByteVector copy_of(std::string_view text) { return copy_of(bytes_of(text)); }

Sink sink_into(ByteVector& file) {
  return [&file](std::uint64_t offset, Bytes bytes) {
    file.resize(std::max(file.size(), offset + bytes.size()));
    std::ranges::copy(bytes, file.data() + offset);
  };
}

/// With its version in one byte before it.
ByteVector payload_of(std::string_view magic, const ByteVector& file) {
  ByteVector payload;
  const storage::Seal seal = storage::read_record(magic, MemorySource(file, ""), payload);
  payload.insert(payload.begin(), static_cast<std::byte>(seal.version));
  return payload;
}

/// The original size in 16 bits, then a float chunk. All decoders must agree on whether it is sound.
void run_chunk(Bytes input) {
  ByteReader in(input);
  const std::size_t bytes = in.read<std::uint16_t>();
  const ByteVector chunk = copy_of(in.take(in.remaining()));
  const bool is_sound = decode_as_warps(chunk, bytes).has_value();
  for (const codec::Kernels* kernels : codec::supported_kernels()) {
    ByteVector out(bytes);
    require(is_sound == (failure_of([&] { decode_floats(*kernels, chunk, out); }) == "(no error)"),
            "decoders disagree");
  }
  expect(is_sound, "the chunk is unsound");
}

std::vector<ByteVector> chunk_seeds() {
  std::vector<ByteVector> seeds;
  for (std::uint32_t seed = 0; seed < 24; ++seed) {
    const ByteVector original = odd_floats(3000 + 500 * seed, 1U << seed % 3, seed);
    ByteVector chunk;
    encode_floats(codec::best_kernels(), original, 1U << seed % 3, chunk);
    ByteWriter out(seeds.emplace_back());
    out.write<std::uint16_t>(original.size());
    out.append(chunk);
  }
  return seeds;
}

ByteVector base_of_chunk(std::size_t bytes) {
  static const ByteVector base = weights(1 << 15);
  return copy_of(std::span(base).first(bytes));
}

/// The same for a difference chunk. All decoders must also agree on its values.
void run_differences(Bytes input) {
  ByteReader in(input);
  const ByteVector base = base_of_chunk(in.read<std::uint16_t>());
  const ByteVector chunk = copy_of(in.take(in.remaining()));
  const std::optional<ByteVector> applied = apply_as_warps(chunk, base);
  for (const codec::Kernels* kernels : codec::supported_kernels()) {
    ByteVector out(base.size());
    const bool is_sound = failure_of([&] { decode_differences(*kernels, chunk, base, out); }) == "(no error)";
    require(is_sound == applied.has_value() && (!is_sound || out == applied), "decoders disagree");
  }
  expect(applied.has_value(), "the chunk is unsound");
}

std::vector<ByteVector> differences_seeds() {
  std::vector<ByteVector> seeds;
  for (std::uint32_t seed = 0; seed < 13; ++seed) {
    const std::uint32_t width = seed < 12 ? 1U << seed % 3 : 2;
    const ByteVector base = base_of_chunk(seed < 12 ? 1001 + 500 * seed : 60'000);
    const ByteVector original =
        width == 2 ? tuned(base, seed, 3e-4F, 64) : stepped(base, width, 1 + seed / 9, seed, 1 + 40 * seed);
    ByteVector chunk;
    encode_differences(codec::best_kernels(), original, base, {width, width == 1 ? 4U : 8U, 64, seed * 64}, chunk);
    ByteWriter out(seeds.emplace_back());
    out.write<std::uint16_t>(original.size());
    out.append(chunk);
  }
  return seeds;
}

/// The same for a ladder chunk.
void run_ladders(Bytes input) {
  ByteReader in(input);
  ByteVector out(in.read<std::uint16_t>());
  decode_ladders(codec::best_kernels(), copy_of(in.take(in.remaining())), out);
}

std::vector<ByteVector> ladders_seeds() {
  std::vector<ByteVector> seeds;
  for (const std::size_t block_rows : {1, 128}) {
    const ByteVector original = through_fp8(weights(4000), 250, block_rows, 128);
    ByteVector chunk;
    require(encode_ladders(codec::best_kernels(), original, {2, 8, 250}, chunk), "a seed fits no ladders");
    ByteWriter out(seeds.emplace_back());
    out.write<std::uint16_t>(original.size());
    out.append(chunk);
  }
  return seeds;
}

/// A blob in memory. Only its header's checksum is put right: `run_chunk` covers what lies behind the others.
void run_blob(Bytes input) {
  ByteVector blob = copy_of(input);
  const std::size_t header_bytes = blob.size() < 16 ? 0 : integer_at<std::uint32_t>(&blob[12]);
  if (header_bytes >= 24 && header_bytes <= blob.size()) {
    const std::uint64_t checksum = codec::checksum(std::span(blob).first(header_bytes - 8));
    std::memcpy(&blob[header_bytes - 8], &checksum, 8);
  }
  const std::uint64_t bytes = storage::StoredBlob(MemorySource(blob, ""), 0, blob.size()).info().type.bytes();
  expect(bytes < 1 << 24, "too large to try");
  ByteVector out(bytes);
  decode_blob(blob, out, {.device = Device::cpu(), .threads = 1});
}

std::vector<ByteVector> blob_seeds() {
  std::vector<ByteVector> seeds;
  for (const TestTensor& tensor : small_tensors()) {
    ByteVector& blob = seeds.emplace_back(max_blob_bytes(tensor.type));
    blob.resize(encode_blob(tensor.type, tensor.data, blob, 1));
  }
  return seeds;
}

/// Any file must round-trip, whether or not it parses.
ByteVector checked_packing(Bytes original) {
  const MemorySource source(original, "");
  Work work({.threads = 1});
  ByteVector packed;
  try {
    storage::FilePacker::of_tensors(source, {}, work).write(sink_into(packed), work);
  } catch (const storage::NotSafetensors&) {
    storage::FilePacker::of_opaque_bytes(source, work).write(sink_into(packed), work);
  }
  ByteVector restored;
  const MemorySource stored(packed, "");
  failure_of([&] { storage::PackedFile{stored, storage::read_index(stored)}.restore(sink_into(restored), work); });
  require(std::ranges::equal(restored, original), "a file does not round-trip");
  return packed;
}

void run_file(Bytes input) {
  const ByteVector packed = checked_packing(input);
  const MemorySource stored(packed, "");
  expect(!storage::read_index(stored).is_opaque(), "it is not safetensors");
  const ByteVector preamble = storage::read_preamble(stored);
  require(failure_of([&] { storage::parse_header(preamble, std::nullopt); }) == "(no error)",
          "a stored header does not parse");
}

std::vector<ByteVector> file_seeds() {
  return {
      copy_of(safetensors_of(small_tensors())), copy_of(safetensors_of({{"é\n", {"F4", {2, 3}}, noise(3)}})),
      copy_of(
          with_length(
              R"( {"a": {"x": [{"y": -1.5e3}, true], "dtype": "BOOL", "shape": [], "data_offsets": [0, 1]}, "__metadata__": null} )") +
          "1")};
}

/// A file of weights in another format, with each `~` standing for an array, so that mutations meet its fields.
void run_container(Bytes input) {
  static const ByteVector array = weights(2048);
  expect(std::ranges::count(input, std::byte{'~'}) <= 16, "too large to try");
  ByteVector file;
  for (const std::byte& byte : input) ByteWriter(file).append(byte == std::byte{'~'} ? Bytes(array) : Bytes(&byte, 1));
  std::uint64_t end = 0;
  bool has_array = false;
  for (const storage::Range& range : storage::find_arrays(MemorySource(file, ""))) {
    require(range.offset >= end && range.bytes <= file.size() - range.offset, "arrays overlap, or leave their file");
    end = range.offset + range.bytes;
    has_array |= std::ranges::equal(Bytes(file).subspan(range.offset, range.bytes), array);
  }
  checked_packing(file);
  expect(has_array, "no array was found");
}

std::vector<ByteVector> container_seeds() {
  using namespace std::string_literals;
  const auto zeros = [](std::size_t count) { return std::string(count, '\0'); };
  const auto u32 = [](std::uint32_t number) { return std::string(reinterpret_cast<char*>(&number), 4); };
  const auto u64 = [&](std::uint32_t number) { return u32(number) + zeros(4); };
  const std::string sizes_and_lengths = u32(4096) + u32(4096) + u32(1);
  const std::string zip = "PK\3\4" + zeros(14) + sizes_and_lengths + "w~" + "PK\1\2" + zeros(16) + sizes_and_lengths +
                          zeros(14) + "w" + "PK\5\6" + zeros(4) + u32(0x10001) + u32(47) + u32(31 + 4096) + zeros(2);
  const auto text = [](const std::string& letters) { return "\x8c" + (static_cast<char>(letters.size()) + letters); };
  const std::string pickle = "\x80\3]q\0B"s + u32(4096) + "~a.";
  const std::string joblib = "\x80\4" + text("NumpyArrayWrapper") + text("shape") + "K\x40K\x20\x86" + text("order") +
                             text("dtype") + text("f2") + "\x94" + text("allow_mmap") +
                             text("numpy_array_alignment_bytes") + "K\x10ub\1\xff~.";
  const std::string storage_class = "ctorch\nBFloat16Storage\nq\1";
  const std::string torch = "\x80\2\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\2M\xe9\3.\x80\2}.\x80\2(" +
                            storage_class + "0h\1" + text("7") + "tQ.\x80\2]" + text("7") + "a." + u64(2048) + '~';
  const std::string storages = "\x80\2" + storage_class + '.' + u64(2048);
  std::string tar = zeros(512) + storages + '~' + zeros(512 - storages.size());
  tar.replace(124, 5, fmt::format("{:o}", storages.size() + 4096)).replace(257, 5, "ustar").replace(0, 1, "w");
  tar.replace(148, 8, 8, ' ');  // The header's checksum counts its own field as spaces.
  tar.replace(148, 6, fmt::format("{:06o}", std::accumulate(tar.begin(), tar.begin() + 512, 0)));
  std::string gguf = "GGUF" + u32(3) + u64(1) + u64(2) + u64(17) + "general.alignment" + u32(4) + u32(8) + u64(1) +
                     "k" + u32(9) + u32(8) + u64(1) + u64(2) + "ab" + u64(1) + "w" + u32(1) + u64(2048) + u32(30) +
                     u64(0);
  gguf += zeros(-gguf.size() % 8) + '~';
  const std::string onnx = "\x08\x09\x3a\x88\x20\x2a\x85\x20\x10\x10\x4a\x80\x20~";
  return {copy_of(zip),    copy_of(gguf),   copy_of(onnx),  copy_of("\x93NUMPY\1\0\2\0{}~"s),
          copy_of(pickle), copy_of(joblib), copy_of(torch), copy_of(tar)};
}

const ByteVector& sound_packed_file() {
  static const ByteVector packed = checked_packing(file_seeds()[0]);
  return packed;
}

/// A version in one byte, then the payload of an index, for a sound file's data.
void run_index(Bytes input) {
  ByteVector packed = sound_packed_file();
  packed.resize(packed.size() - storage::read_index(MemorySource(packed, "")).seal.stored_bytes);
  ByteReader in(input);
  const auto version = in.read<std::uint8_t>();
  storage::write_record(storage::kIndexMagic, version, in.take(in.remaining()), packed.size(), sink_into(packed));
  const MemorySource stored(packed, "");
  Work work({.threads = 1});
  const storage::Index index = storage::read_index(stored);
  const auto is_alone = [](const storage::Segment& segment) {
    return !segment.base_tensor && segment.kind != storage::Segment::Kind::shared;
  };
  if (std::ranges::all_of(index.segments, is_alone)) storage::PackedFile{stored, index}.restore(discard, work);
}

std::vector<ByteVector> index_seeds() {
  ByteVector delta = sound_packed_file();
  storage::Index index = storage::read_index(MemorySource(delta, ""));
  index.path = "a/b";
  index.base = {storage::Sha256{1}, {"../base", "hf://owner/name@1"}};
  index.segments[0].base_tensor = storage::BaseTensor{{5}};
  index.segments[3].kind = storage::Segment::Kind::shared;
  index.segments[3].place = {"c/d", 8, 16, 6};
  write_index(index, sink_into(delta));
  delta.resize(index.stored_file_bytes());
  return {payload_of(storage::kIndexMagic, sound_packed_file()), payload_of(storage::kIndexMagic, delta)};
}

/// A version in one byte, then the payload of a manifest.
void run_manifest(Bytes input) {
  ByteVector file;
  ByteReader in(input);
  const auto version = in.read<std::uint8_t>();
  storage::write_record(kManifestMagic, version, in.take(in.remaining()), 0, sink_into(file));
  const storage::Manifest manifest = storage::read_manifest(MemorySource(file, ""));
  for (const storage::Entry& entry : manifest.entries) {
    require(entry.link == storage::Link::none || find_entry(manifest.entries, entry.target) != nullptr,
            "a link leads out of the bundle");
    const std::filesystem::path root = "/root";
    require((root / entry.path).lexically_normal().native() == "/root/" + entry.path, "a path leaves its folder");
    storage::remove_insertions("{\"a\": 1, \"b\": 2}", entry.insertions);
  }
}

std::vector<ByteVector> manifest_seeds() {
  using storage::Storage;
  storage::Entries entries = {{"a", Storage::folder},
                              {"a/.b/c..", Storage::tensors, true, 9, 5, 1},
                              {"config.json", Storage::edited, false, 8, 16, 2, {{7, 8}}}};
  std::array<ByteVector, 2> files;
  storage::write_manifest({entries}, sink_into(files[0]));
  entries.push_back({.path = "d", .storage = Storage::linked, .link = storage::Link::symbolic, .target = "a/.b/c.."});
  storage::write_manifest({entries, storage::Sha256{1}}, sink_into(files[1]));
  return {payload_of(kManifestMagic, files[0]), payload_of(kManifestMagic, files[1])};
}

void run_config(Bytes input) {
  const std::string_view original = text_of(input);
  const std::string shown = printable(original);
  require(printable(shown) == shown && shown.find('\x1b') == std::string::npos, "text is not inert");
  require(failure_of([&] { remove_insertions(original, storage::find_mark(original)); }) == "(no error)",
          "a mark does not fit its text");
  const std::optional<storage::EditedConfig> edited = storage::mark_config(original);
  if (!edited) throw Error("it is not an object");
  std::string restored;
  failure_of([&] { restored = remove_insertions(edited->text, edited->insertions); });
  require(restored == original, "a config does not round-trip");
}

std::vector<ByteVector> config_seeds() {
  return {copy_of("{}"), copy_of(R"({"a": ["\"é", {"b": NaN}], "quantization_config": {"bits": 8}, "c": null} )"),
          copy_of(R"({"quantization_config": {"format_version": 1, "original": {}, "quant_method": "welter"}})")};
}

}  // namespace

std::span<const FuzzTarget> fuzz_targets() {
  static constexpr auto kTargets = std::to_array<FuzzTarget>({{"chunk", run_chunk, chunk_seeds},
                                                              {"differences", run_differences, differences_seeds},
                                                              {"ladders", run_ladders, ladders_seeds},
                                                              {"container", run_container, container_seeds},
                                                              {"blob", run_blob, blob_seeds},
                                                              {"file", run_file, file_seeds},
                                                              {"index", run_index, index_seeds},
                                                              {"manifest", run_manifest, manifest_seeds},
                                                              {"config", run_config, config_seeds}});
  return kTargets;
}

}  // namespace welter::testing
