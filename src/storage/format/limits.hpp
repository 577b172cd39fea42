// The limits that docs/reference/format.md states. Each is checked before memory is allocated for what it limits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace welter::storage {

/// The latest version, in which every index and manifest is written.
inline constexpr std::uint32_t kFormatVersion = 3;

inline constexpr std::uint64_t kMaxFileBytes = std::uint64_t{1} << 40;
inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  ///< The safetensors library's own limit.
inline constexpr std::size_t kMaxTensors = 1'000'000;
inline constexpr std::size_t kMaxRank = 64;
inline constexpr int kMaxJsonDepth = 128;
inline constexpr std::size_t kMaxRecordBytes = std::size_t{1} << 28;  ///< An index or a manifest, decompressed.
inline constexpr std::size_t kMaxFiles = 1'000'000;
inline constexpr std::size_t kMaxPathBytes = 4096;
inline constexpr int kMaxFolderDepth = 64;
inline constexpr std::size_t kMaxConfigBytes = std::size_t{1} << 26;

/// How long a chain of deltas may become by packing. Each link costs a decoding pass.
inline constexpr std::size_t kMaxChainPacked = 8;
/// A chain also grows when a base is replaced by a delta of it, which must not make the earlier deltas unreadable.
inline constexpr std::size_t kMaxChainRead = 256;

}  // namespace welter::storage
