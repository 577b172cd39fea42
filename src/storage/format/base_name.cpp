#include "storage/format/base_name.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

// The one-call form that replaces these would bring all of OpenSSL into the library.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include "storage/format/limits.hpp"

namespace welter::storage {
namespace {

enum Form : std::uint8_t { kNoBase, kWithoutHash, kWithHash };

}  // namespace

Sha256 sha256_of(Bytes bytes) {
  SHA256_CTX context;
  Sha256 hash;
  SHA256_Init(&context);
  SHA256_Update(&context, bytes.data(), bytes.size());
  SHA256_Final(hash.data(), &context);
  return hash;
}

std::string hexadecimal(const Sha256& hash) { return fmt::format("{:02x}", fmt::join(hash, "")); }

void write_base_name(const std::optional<BaseName>& name, ByteWriter& out) {
  out.write<std::uint8_t>(!name ? kNoBase : name->sha256 ? kWithHash : kWithoutHash);
  if (!name) return;
  if (name->sha256) out.append(std::as_bytes(std::span(*name->sha256)));
  out.write<std::uint8_t>(name->places.size());
  for (const std::string& place : name->places) out.write_text(place);
}

std::optional<BaseName> read_base_name(ByteReader& in, std::uint32_t version) {
  const auto form = in.read<std::uint8_t>();
  expect(form <= kWithHash, "it names its base in an unknown way");
  if (form == kNoBase) return std::nullopt;
  BaseName name;
  if (form == kWithHash) std::memcpy(name.sha256.emplace().data(), in.take(sizeof(Sha256)).data(), sizeof(Sha256));
  if (version == 2) {
    // The outline and the probes describe the whole base, which may have changed in tensors that are not needed.
    constexpr std::uint64_t kProbeBytes = 12;
    in.take(sizeof(std::uint64_t));
    in.take(in.read<std::uint8_t>() * kProbeBytes);
  }
  name.places.resize(in.read<std::uint8_t>());
  for (std::string& place : name.places) {
    place = in.read_text();
    expect(!place.empty() && place.size() <= kMaxPathBytes && place.find('\0') == std::string::npos,
           "its base's place is not a path");
  }
  return name;
}

}  // namespace welter::storage
