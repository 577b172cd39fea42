#include "storage/write/blob_writer.hpp"

#include <algorithm>
#include <array>

#include "base/host_device.hpp"
#include "storage/codec/dispatch.hpp"
#include "storage/format/dtype.hpp"

namespace welter::storage {
namespace {

/// One chunk of a part. A part without chunks has a task too, which reserves its room in the file.
struct Task {
  Part* part;
  std::uint64_t chunk;
};

codec::Contents contents_of(const Part& part, const TensorType& type, std::uint64_t chunk) {
  const Dtype& dtype = dtype_named(type.dtype);
  if (dtype.float_bytes == 0) return {.is_unknown = part.is_of_unknown_type};
  // A convolution's last dimensions are too short to count as rows.
  constexpr std::uint64_t kShortestRow = 64;
  std::uint64_t row_values = 0;
  for (std::size_t side = type.shape.size(); side > 1 && row_values < kShortestRow;) {
    row_values = std::max<std::uint64_t>(row_values, 1) * type.shape[--side];
  }
  return {dtype.float_bytes, dtype.exponent_bits, row_values, chunk * codec::kChunkBytes / dtype.float_bytes};
}

/// The base's chunk, cut or filled with zeros to `bytes`; or nothing. It lasts until this thread's next call.
Bytes read_base(Part& part, std::uint64_t chunk, std::size_t bytes) {
  thread_local std::vector<std::byte> scratch;
  if (!part.base_tensor || chunk >= part.base_chunks.size()) return {};
  const MutableBytes room = scratch_of(scratch, codec::kChunkBytes);
  const Bytes base = read_piece(part.base_chunks[chunk], room.first(part.base_chunks[chunk].original_bytes));
  part.base_tensor->checksums[chunk] = codec::checksum(base);
  part.base_hashes[chunk] = sha256_of(base);
  std::ranges::fill(room.first(bytes).subspan(std::min(base.size(), bytes)), std::byte{0});
  return room.first(bytes);
}

/// Codes a chunk and fills in its entry. The result lasts until this thread's next call.
Bytes encode(const Source& source, Part& part, std::uint64_t chunk, const TensorType& type, ChunkEntry& entry) {
  thread_local std::vector<std::byte> scratch;
  const std::uint32_t bytes = original_chunk_bytes(part.original_bytes, chunk);
  const Bytes base = read_base(part, chunk, bytes);
  const Bytes original = source.view(part.source_offset + chunk * codec::kChunkBytes, bytes, scratch);
  const std::uint64_t original_checksum = codec::checksum(original);
  const codec::Chunk coded = codec::encode_chunk(original, contents_of(part, type, chunk), base);
  const std::uint64_t stored_checksum =
      coded.codec == codec::Codec::raw ? original_checksum : codec::checksum(coded.stored);
  entry = {coded.codec, static_cast<std::uint32_t>(coded.stored.size()), {stored_checksum, original_checksum}};
  return coded.stored;
}

class Writer {
 public:
  Writer(const Source& source, std::uint64_t offset, const Sink& sink, Work& work)
      : source_(source), sink_(sink), work_(work), end_(offset) {}

  std::uint64_t write(std::span<Part> parts) {
    std::vector<Task> tasks;
    for (Part& part : parts) {
      if (part.blob && holds_data(part.blob->info)) part.blob->chunks.resize(chunk_count(part.original_bytes));
      if (!part.base_chunks.empty()) part.base_tensor = {std::vector<std::uint64_t>(chunk_count(part.original_bytes))};
      part.base_hashes.resize(part.base_chunks.size());
      const std::uint64_t chunks = part.blob ? std::max<std::uint64_t>(part.blob->chunks.size(), 1) : 1;
      for (std::uint64_t chunk = 0; chunk < chunks; ++chunk) tasks.push_back({&part, chunk});
    }
    work_.for_each(tasks.size(), [&](std::size_t index) {
      try {
        run(*tasks[index].part, tasks[index].chunk, index);
      } catch (...) {
        turns_.abandon();
        throw;
      }
    });
    for (Part& part : parts) {
      if (part.blob && std::ranges::any_of(part.blob->chunks, codec::needs_base, &ChunkEntry::codec)) continue;
      part.base_tensor.reset();
      part.base_hashes.clear();
    }
    return end_;
  }

 private:
  void run(Part& part, std::uint64_t chunk, std::size_t turn) {
    Bytes stored;
    if (part.blob && !part.blob->chunks.empty()) {
      BlobHeader& blob = *part.blob;
      stored = encode(source_, part, chunk, blob.info.type, blob.chunks[chunk]);
      if (part.may_stay_plain && blob.chunks.size() == 1 &&
          blob_header_bytes(blob.info) + stored.size() + kLeastSaving > part.original_bytes) {
        part.blob.reset();
      }
    }
    if (!part.blob) {
      turns_.take(turn, [&] {
        part.stored_offset = end_;
        part.stored_bytes = part.original_bytes;
        end_ += part.original_bytes;
      });
      return;
    }

    const BlobHeader& blob = *part.blob;
    const bool is_last = chunk + 1 >= blob.chunks.size();
    std::uint64_t offset = 0;
    const bool has_room = turns_.take(turn, [&] {
      if (chunk == 0) part.stored_offset = std::exchange(end_, end_ + blob_header_bytes(blob.info));
      offset = std::exchange(end_, end_ + stored.size());
      if (!is_last) return;
      part.stored_bytes = round_up(end_ - part.stored_offset, kBlobAlignment);
      end_ = part.stored_offset + part.stored_bytes;
    });
    if (!has_room) return;
    sink_(offset, stored);
    if (is_last) {
      // Every earlier chunk filled in its entry before it took its turn.
      const std::vector<std::byte> header = write_blob_header(blob);
      part.header_checksum = integer_at<std::uint64_t>(&header[header.size() - sizeof(std::uint64_t)]);
      sink_(part.stored_offset, header);
      constexpr std::array<std::byte, kBlobAlignment> kZeros = {};
      offset += stored.size();
      sink_(offset, std::span(kZeros).first(part.stored_offset + part.stored_bytes - offset));
    }
    work_.advance(is_last ? part.original_bytes - chunk * codec::kChunkBytes : codec::kChunkBytes);
  }

  const Source& source_;
  const Sink& sink_;
  Work& work_;
  Turns turns_;
  std::uint64_t end_;
};

}  // namespace

std::uint64_t write_blobs(const Source& source, std::span<Part> parts, std::uint64_t offset, const Sink& sink,
                          Work& work) {
  return Writer(source, offset, sink, work).write(parts);
}

std::uint64_t max_stored_bytes(const Part& part) {
  if (!part.blob || (part.may_stay_plain && chunk_count(part.original_bytes) == 1)) return part.original_bytes;
  const BlobInfo& info = part.blob->info;
  return round_up(blob_header_bytes(info) + (holds_data(info) ? part.original_bytes : 0), kBlobAlignment);
}

}  // namespace welter::storage
