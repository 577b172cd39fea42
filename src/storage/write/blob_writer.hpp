// Encoding a run of tensors, with all their chunks shared among the threads.
#pragma once

#include "storage/format/blob.hpp"
#include "storage/format/index.hpp"

namespace welter::storage {

/// A blob must save this much to pay for its entries in the index.
inline constexpr std::uint64_t kLeastSaving = 64;

/// A range of the source, and what becomes of it.
struct Part {
  std::uint64_t source_offset = 0;
  std::uint64_t original_bytes = 0;
  std::optional<BlobHeader> blob{};  ///< None to leave room for the bytes as they are.
  /// Whether `blob` may be dropped if it is a single chunk that does not shrink.
  bool may_stay_plain = false;
  bool is_of_unknown_type = false;   ///< Its blob says U8, but it may hold floats.
  std::vector<Piece> base_chunks{};  ///< Of the tensor to try differences from, as far as it reaches.

  // What `write_blobs` fills in. The first two are set only if differences were used.
  std::optional<BaseTensor> base_tensor{};
  std::vector<Sha256> base_hashes{};  ///< Of each of `base_chunks`.
  std::uint64_t stored_offset = 0;
  std::uint64_t stored_bytes = 0;
  std::uint64_t header_checksum = 0;
};

/// Lays the parts end to end from `offset`, writes those that are blobs, and returns where they end.
std::uint64_t write_blobs(const Source& source, std::span<Part> parts, std::uint64_t offset, const Sink& sink,
                          Work& work);

std::uint64_t max_stored_bytes(const Part& part);

}  // namespace welter::storage
