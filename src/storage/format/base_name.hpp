// How a delta names its base.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>

#include "base/bytes.hpp"

namespace welter::storage {

using Sha256 = std::array<unsigned char, 32>;

Sha256 sha256_of(Bytes bytes);
inline Sha256 sha256_of(std::span<const Sha256> hashes) { return sha256_of(std::as_bytes(hashes)); }
std::string hexadecimal(const Sha256& hash);

/// A place that starts with this is a revision on the Hub, as `HubSnapshot::name`.
inline constexpr std::string_view kHubScheme = "hf://";

struct BaseName {
  /// Of the chunks of the base that the file uses. In version 2 it is of the whole base, and a folder's manifest alone
  /// has it.
  std::optional<Sha256> sha256;
  /// Where the base was. A relative path starts from the folder of the packed file, or in version 2 from the folder
  /// that holds its bundle.
  std::vector<std::string> places;
};

/// As version 3 has it.
void write_base_name(const std::optional<BaseName>& name, ByteWriter& out);
std::optional<BaseName> read_base_name(ByteReader& in, std::uint32_t version);

}  // namespace welter::storage
