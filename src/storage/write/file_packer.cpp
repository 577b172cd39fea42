#include "storage/write/file_packer.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "base/host_device.hpp"
#include "base/text.hpp"
#include "storage/codec/dispatch.hpp"
#include "storage/containers/containers.hpp"
#include "storage/format/limits.hpp"

namespace welter::storage {
namespace {

/// A smaller tensor would rarely pay for a blob's header.
constexpr std::uint64_t kSmallestBlobBytes = 1024;

/// A checksum of a part's first `count` bytes, whatever its size.
std::uint64_t fingerprint(const Source& source, const Part& part, std::uint64_t count) {
  std::vector<std::byte> scratch;
  std::array<std::uint64_t, 2> chain = {};
  for (std::uint64_t at = 0; at < count; at += codec::kChunkBytes) {
    const std::uint64_t step = std::min<std::uint64_t>(codec::kChunkBytes, count - at);
    chain[1] = codec::checksum(source.view(part.source_offset + at, step, scratch));
    chain[0] = codec::checksum(std::as_bytes(std::span(chain)));
  }
  return chain[0];
}

}  // namespace

bool is_chosen(const std::string& name, const std::vector<std::string>& globs) {
  return globs.empty() || std::ranges::any_of(globs, [&](const std::string& glob) {
           return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
         });
}

FilePacker::FilePacker(const Source& source) : source_(source) {
  if (source.size() > kMaxFileBytes) throw Error(source.name() + " is larger than the limit of 1 TiB for one file");
}

FilePacker FilePacker::of_tensors(const Source& source, const std::vector<std::string>& only, Work& work) {
  FilePacker packer(source);
  Index& index = packer.index_;
  index.original_preamble = read_preamble(source);
  packer.header_ = parse_header(index.original_preamble, source.size() - index.original_preamble.size());
  if (std::ranges::count(packer.header_.tensors, kIndexTensorName, &HeaderTensor::name) > 0) {
    throw NotSafetensors("it has a tensor named " + in_quotes(kIndexTensorName) + ", but is not a sound packed file");
  }
  packer.plan_parts(only);
  packer.find_duplicates(work);
  packer.reserve_header();
  return packer;
}

FilePacker FilePacker::of_opaque_bytes(const Source& source, Work& work) {
  FilePacker packer(source);
  for (const Range& array : find_arrays(source)) {
    packer.add_opaque_part(array.offset);
    packer.add_opaque_part(array.offset + array.bytes);
  }
  packer.add_opaque_part(source.size());
  packer.plan_parts({});
  for (Part& part : packer.parts_) part.is_of_unknown_type = true;
  packer.find_duplicates(work);
  packer.index_.stored_preamble_bytes = kOpaquePreamble.size();
  return packer;
}

void FilePacker::add_opaque_part(std::uint64_t end) {
  const std::uint64_t begin = header_.tensors.empty() ? 0 : header_.tensors.back().end;
  if (end > begin) header_.tensors.push_back({"", {"U8", {end - begin}}, begin, end});
}

void FilePacker::reserve_header() {
  // The header comes first but is written last, so it gets room for the largest numbers that it could hold.
  const std::uint64_t most_bytes = round_up<std::uint64_t>(stored_header(Sizes::largest).size(), kBlobAlignment);
  if (most_bytes > kMaxHeaderBytes) throw NotSafetensors("its header is too near the limit of 100,000,000 bytes");
  index_.stored_preamble_bytes = kLengthBytes + most_bytes;
}

void FilePacker::share(SharedTensors& shared, Work& work) {
  shared_ = &shared;
  for (std::size_t index = 0; index < parts_.size(); ++index) {
    Part& part = parts_[index];
    if (!part.blob) continue;
    // A duplicate of a shared tensor is shared too.
    const bool is_duplicate = part.blob->info.duplicate_of.has_value();
    const auto original = is_duplicate ? shared_parts_.find(originals_[index]) : shared_parts_.end();
    const Segment* found = original != shared_parts_.end() ? &original->second
                           : is_duplicate                  ? nullptr
                                          : shared.find(source_, part.source_offset, part.original_bytes, work);
    if (found == nullptr) continue;
    part.blob->info = {part.blob->info.type, std::nullopt, found->place.path};
    shared_parts_[index] = *found;
  }
}

void FilePacker::use_base(const std::function<std::optional<FoundTensor>(const HeaderTensor&)>& match,
                          std::vector<std::string> places) {
  base_places_ = std::move(places);
  for (std::size_t index = 0; index < parts_.size() && !index_.is_opaque(); ++index) {
    // A base may have a tied tensor under any one of its names.
    Part& part = parts_[originals_.contains(index) ? originals_[index] : index];
    if (!part.blob || !holds_data(part.blob->info) || !part.base_chunks.empty()) continue;
    if (const auto found = match(header_.tensors[index]))
      part.base_chunks = found->chunks(0, chunk_count(part.original_bytes));
  }
}

void FilePacker::plan_parts(const std::vector<std::string>& only) {
  std::vector<std::byte> scratch;
  for (const HeaderTensor& tensor : header_.tensors) {
    Part& part = parts_.emplace_back();
    part.source_offset = index_.original_preamble.size() + tensor.begin;
    part.original_bytes = tensor.end - tensor.begin;
    // Salvaging tells a blob by its first bytes, so a tensor that starts like one has to become one.
    part.may_stay_plain = tensor.type.dtype != "U8" || part.original_bytes < kMagicBytes ||
                          !is_blob(source_.view(part.source_offset, kMagicBytes, scratch));
    if (!part.may_stay_plain || (part.original_bytes >= kSmallestBlobBytes && is_chosen(tensor.name, only))) {
      part.blob = BlobHeader{{tensor.type, {}}};
    }
  }
}

void FilePacker::find_duplicates(Work& work) {
  // Nearly all tensors differ in their first bytes. Of those that do not, nearly all equal the first such, and only
  // the rest are told apart by a checksum of everything; so no tensor is read more than a few times.
  using Key = std::tuple<std::string, std::vector<std::uint64_t>, std::uint64_t>;
  std::array<std::map<Key, std::size_t>, 2> firsts;
  for (std::size_t index = 0; index < parts_.size(); ++index) {
    Part& part = parts_[index];
    if (!part.blob || part.original_bytes < kSmallestBlobBytes) continue;
    const TensorType& type = part.blob->info.type;
    for (const bool is_whole : {false, true}) {
      const Key key = {type.dtype, type.shape,
                       fingerprint(source_, part, is_whole ? part.original_bytes : kSmallestBlobBytes)};
      const std::size_t first = firsts[is_whole ? 1 : 0].try_emplace(key, index).first->second;
      if (first == index) break;
      const BlobInfo reference = {type, header_.tensors[first].name};
      // The saving must also cover the first one's header, since that one now has to be a blob.
      if (2 * (blob_header_bytes(reference) + kLeastSaving) > part.original_bytes) break;
      if (!have_same_bytes(source_, parts_[first].source_offset, source_, part.source_offset, part.original_bytes,
                           work))
        continue;
      part.blob->info.duplicate_of = reference.duplicate_of;
      parts_[first].may_stay_plain = false;
      originals_[index] = first;
      break;
    }
    work.advance(0);
  }
}

std::string FilePacker::stored_header(Sizes sizes) const {
  std::string entries;
  std::uint64_t end = 0;
  for (std::size_t index = 0; index < parts_.size(); ++index) {
    const Part& part = parts_[index];
    HeaderTensor tensor = header_.tensors[index];
    tensor.begin = end;
    tensor.end = end += sizes == Sizes::written ? part.stored_bytes : max_stored_bytes(part);
    std::string as_plain = ",";
    append_entry(tensor, as_plain);
    std::string as_blob = ",";
    append_entry({tensor.name, {std::string(kBlobDtype), {end - tensor.begin}}, tensor.begin, end}, as_blob);
    const bool may_be_longer = sizes == Sizes::largest && as_plain.size() > as_blob.size();
    entries += !part.blob || may_be_longer ? as_plain : as_blob;
  }
  const std::uint64_t index_bytes = sizes == Sizes::written ? index_.stored_index_bytes() : 2 * kMaxRecordBytes;
  std::string json = "{";
  append_entry({std::string(kIndexTensorName), {std::string(kIndexDtype), {index_bytes}}, end, end + index_bytes},
               json);
  if (!header_.metadata.empty()) json += R"(,"__metadata__":)" + header_.metadata;
  return json + entries + '}';
}

void FilePacker::list_segments() {
  std::vector<Segment>& segments = index_.segments;
  std::vector<std::uint32_t> segment_of_part;
  std::vector<Sha256> base_hashes;
  bool is_delta = false;
  for (const Part& part : parts_) {
    const std::size_t index = segment_of_part.size();
    segment_of_part.push_back(segments.size());
    if (part.blob) {
      Segment segment = {Segment::Kind::blob};
      segment.base_tensor = part.base_tensor;
      if (part.blob->info.stored_in) segment = shared_parts_[index];
      if (part.blob->info.duplicate_of) {
        segment.kind = Segment::Kind::duplicate;
        segment.duplicate_of = segment_of_part[originals_[index]];
      }
      segment.original_bytes = part.original_bytes;
      segment.stored_bytes = part.stored_bytes;
      segment.checksums = {part.header_checksum};
      is_delta = is_delta || segment.base_tensor;
      base_hashes.insert(base_hashes.end(), part.base_hashes.begin(), part.base_hashes.end());
      index_.append(std::move(segment));
      if (shared_ != nullptr) shared_->add(index_.path, part.source_offset, segments.back(), part.blob->chunks);
    } else if (!segments.empty() && segments.back().kind == Segment::Kind::plain) {
      segments.back().stored_bytes = segments.back().original_bytes += part.original_bytes;
    } else if (part.original_bytes > 0) {
      index_.append({Segment::Kind::plain, part.original_bytes, part.original_bytes});
    }
  }
  if (is_delta) index_.base = {sha256_of(base_hashes), base_places_};
}

void FilePacker::copy_plain_segment(Segment& segment, const Sink& sink, Work& work) const {
  segment.checksums.resize(ceil_div(segment.original_bytes, kPlainBlockBytes));
  const std::uint64_t source_offset = index_.original_preamble.size() + segment.original_offset;
  work.for_each(segment.checksums.size(), [&](std::size_t block) {
    thread_local std::vector<std::byte> scratch;
    const std::uint64_t at = block * kPlainBlockBytes;
    const Bytes bytes =
        source_.view(source_offset + at, std::min(kPlainBlockBytes, segment.original_bytes - at), scratch);
    segment.checksums[block] = codec::checksum(bytes);
    sink(segment.stored_offset + at, bytes);
    work.advance(bytes.size());
  });
}

Index FilePacker::write(const Sink& sink, Work& work) && {
  write_blobs(source_, parts_, index_.stored_preamble_bytes, sink, work);
  list_segments();
  for (Segment& segment : index_.segments) {
    if (segment.kind == Segment::Kind::plain) copy_plain_segment(segment, sink, work);
  }
  write_index(index_, sink);

  std::vector<std::byte> preamble;
  ByteWriter out(preamble);
  if (index_.is_opaque()) {
    out.append(bytes_of(kOpaquePreamble));
  } else {
    out.write<std::uint64_t>(index_.stored_preamble_bytes - kLengthBytes);
    out.append(bytes_of(stored_header(Sizes::written)));
    if (preamble.size() > index_.stored_preamble_bytes) throw std::logic_error("a header outgrew its room");
    preamble.resize(index_.stored_preamble_bytes, std::byte{' '});
  }
  write_stored_preamble(index_, preamble, sink);
  work.advance(index_.original_preamble.size());
  return std::move(index_);
}

}  // namespace welter::storage
