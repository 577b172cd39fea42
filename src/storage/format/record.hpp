// A sealed record: compressed bytes and a trailer that checks them. An index and a manifest are each one.
#pragma once

#include "base/file.hpp"

namespace welter::storage {

/// What a record's trailer says of it.
struct Seal {
  std::uint64_t stored_bytes = 0;
  std::uint64_t checksum = 0;
  std::uint32_t version = 1;
};

/// Throws the error that tells a user to upgrade, unless this release reads `version`.
void require_known_version(std::uint32_t version, std::string_view subject);

/// Writes the record at `offset`.
Seal write_record(std::string_view magic, std::uint32_t version, Bytes payload, std::uint64_t offset, const Sink& sink);

bool ends_with(const Source& source, std::string_view magic);

/// Reads the record that ends the source.
Seal read_record(std::string_view magic, const Source& source, std::vector<std::byte>& payload);

}  // namespace welter::storage
