#include "fuzz/targets.hpp"

#include <array>

#include "bundle/file_packer.hpp"
#include "bundle/manifest.hpp"
#include "bundle/packed_file.hpp"
#include "codec/dispatch.hpp"
#include "support/checkpoints.hpp"
#include "support/warp_decoder.hpp"

namespace welter::testing {
namespace {

using bundle::kManifestMagic;
using bundle::MemorySource;
using codec::ByteReader;
using codec::Bytes;
using codec::ByteWriter;

void require(bool holds, const char* otherwise) {
  if (!holds) throw std::logic_error(otherwise);
}

ByteVector copy_of(Bytes bytes) { return {bytes.begin(), bytes.end()}; }
ByteVector copy_of(std::string_view text) { return copy_of(codec::bytes_of(text)); }

bundle::Sink sink_into(ByteVector& file) {
  return [&file](std::uint64_t offset, Bytes bytes) {
    file.resize(std::max(file.size(), offset + bytes.size()));
    std::ranges::copy(bytes, file.data() + offset);
  };
}

ByteVector payload_of(std::string_view magic, const ByteVector& file) {
  ByteVector payload;
  bundle::read_record(magic, MemorySource(file, ""), payload);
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
  codec::expect(is_sound, "the chunk is unsound");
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

/// A blob in memory. Only its header's checksum is put right: `run_chunk` covers what lies behind the others.
void run_blob(Bytes input) {
  ByteVector blob = copy_of(input);
  const std::size_t header_bytes = blob.size() < 16 ? 0 : codec::load<std::uint32_t>(&blob[12]);
  if (header_bytes >= 24 && header_bytes <= blob.size()) {
    const std::uint64_t checksum = codec::checksum(std::span(blob).first(header_bytes - 8));
    std::memcpy(&blob[header_bytes - 8], &checksum, 8);
  }
  const std::uint64_t bytes = blob_info(blob).type.bytes();
  codec::expect(bytes < 1 << 24, "too large to try");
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
  bundle::Work work({.threads = 1});
  ByteVector packed;
  try {
    bundle::FilePacker::of_tensors(source, {}, work).write(sink_into(packed), work);
  } catch (const bundle::NotSafetensors&) {
    bundle::FilePacker::of_opaque_bytes(source).write(sink_into(packed), work);
  }
  ByteVector restored;
  const MemorySource stored(packed, "");
  failure_of([&] { restore_file(stored, read_index(stored), sink_into(restored), work); });
  require(std::ranges::equal(restored, original), "a file does not round-trip");
  return packed;
}

void run_file(Bytes input) {
  const ByteVector packed = checked_packing(input);
  const MemorySource stored(packed, "");
  codec::expect(!read_index(stored).is_opaque(), "it is not safetensors");
  const ByteVector preamble = read_preamble(stored);
  require(failure_of([&] { bundle::parse_header(preamble, packed.size() - preamble.size()); }) == "(no error)",
          "a packed file is not safetensors");
}

std::vector<ByteVector> file_seeds() {
  return {
      copy_of(safetensors_of(small_tensors())), copy_of(safetensors_of({{"é\n", {"F4", {2, 3}}, noise(3)}})),
      copy_of(
          with_length(
              R"( {"a": {"x": [{"y": -1.5e3}, true], "dtype": "BOOL", "shape": [], "data_offsets": [0, 1]}, "__metadata__": null} )") +
          "1")};
}

const ByteVector& sound_packed_file() {
  static const ByteVector packed = checked_packing(file_seeds()[0]);
  return packed;
}

/// The payload of an index, for a sound file's data.
void run_index(Bytes input) {
  ByteVector packed = sound_packed_file();
  packed.resize(packed.size() - read_index(MemorySource(packed, "")).seal.stored_bytes);
  bundle::write_record(bundle::kIndexMagic, input, packed.size(), sink_into(packed));
  const MemorySource stored(packed, "");
  bundle::Work work({.threads = 1});
  restore_file(stored, read_index(stored), bundle::discard, work);
}

std::vector<ByteVector> index_seeds() { return {payload_of(bundle::kIndexMagic, sound_packed_file())}; }

/// The payload of a manifest.
void run_manifest(Bytes input) {
  ByteVector file;
  bundle::write_record(kManifestMagic, input, 0, sink_into(file));
  for (const bundle::Entry& entry : read_manifest(MemorySource(file, ""))) {
    const std::filesystem::path root = "/root";
    require((root / entry.path).lexically_normal().native() == "/root/" + entry.path, "a path leaves its folder");
    bundle::remove_insertions("{\"a\": 1, \"b\": 2}", entry.insertions);
  }
}

std::vector<ByteVector> manifest_seeds() {
  using bundle::Storage;
  ByteVector file;
  bundle::write_manifest({{"a", Storage::folder},
                          {"a/.b/c..", Storage::tensors, true, 9, 5, 1},
                          {"config.json", Storage::edited, false, 8, 16, 2, {{7, 8}}}},
                         sink_into(file));
  return {payload_of(kManifestMagic, file)};
}

void run_config(Bytes input) {
  const std::string_view original = codec::text_of(input);
  const std::string shown = printable(original);
  require(printable(shown) == shown && shown.find('\x1b') == std::string::npos, "text is not inert");
  const std::optional<bundle::EditedConfig> edited = bundle::mark_config(original);
  if (!edited) throw Error("it is not an object");
  std::string restored;
  failure_of([&] { restored = remove_insertions(edited->text, edited->insertions); });
  require(restored == original, "a config does not round-trip");
}

std::vector<ByteVector> config_seeds() {
  return {copy_of("{}"), copy_of(R"({"a": ["\"é", {"b": NaN}], "quantization_config": {"bits": 8}, "c": null} )")};
}

}  // namespace

std::span<const FuzzTarget> fuzz_targets() {
  static constexpr auto kTargets = std::to_array<FuzzTarget>({{"chunk", run_chunk, chunk_seeds},
                                                              {"blob", run_blob, blob_seeds},
                                                              {"file", run_file, file_seeds},
                                                              {"index", run_index, index_seeds},
                                                              {"manifest", run_manifest, manifest_seeds},
                                                              {"config", run_config, config_seeds}});
  return kTargets;
}

}  // namespace welter::testing
