// Reading the small fields of another program's file format.
#pragma once

#include <algorithm>

#include "storage/containers/containers.hpp"

namespace welter::storage {

/// A position within a range of a file. It throws `Damaged` rather than leave the range. Offsets count from the start
/// of the file.
class Cursor {
 public:
  /// The range must lie inside the file.
  Cursor(const Source& source, Range range) : source_(source), range_(range), offset_(range.offset) {}

  [[nodiscard]] Range range() const { return range_; }
  [[nodiscard]] std::uint64_t offset() const { return offset_; }
  [[nodiscard]] std::uint64_t remaining() const { return range_.end() - offset_; }

  void seek(std::uint64_t offset) {
    expect(offset >= range_.offset && offset <= range_.end(), "an offset is out of range");
    offset_ = offset;
  }

  /// Returns what it passed over.
  Range skip(std::uint64_t count) {
    expect(count <= remaining(), "a field runs past the end");
    return {std::exchange(offset_, offset_ + count), count};
  }

  /// The result lasts until the next read.
  Bytes take(std::uint64_t count) {
    constexpr std::uint64_t kWindowBytes = 4096;
    const std::uint64_t first = skip(count).offset;
    if (first < window_offset_ || offset_ > window_offset_ + window_.size()) {
      window_ = {};  // A read that fails leaves nothing valid.
      window_offset_ = first;
      window_ = source_.view(first, std::min(std::max(count, kWindowBytes), range_.end() - first), scratch_);
    }
    return window_.subspan(first - window_offset_, count);
  }

  template <std::integral T>
  T read() {
    return integer_at<T>(take(sizeof(T)).data());
  }

  /// Whether `text` comes `distance` bytes from here.
  bool sees(std::string_view text, std::uint64_t distance = 0) {
    if (remaining() < distance + text.size()) return false;
    const bool is_there = text_of(take(distance + text.size())).ends_with(text);
    offset_ -= distance + text.size();
    return is_there;
  }

  /// Passes over `text` if it comes next.
  bool accept(std::string_view text) {
    if (!sees(text)) return false;
    skip(text.size());
    return true;
  }

 private:
  const Source& source_;
  Range range_;
  std::uint64_t offset_;
  std::uint64_t window_offset_ = 0;
  Bytes window_;
  std::vector<std::byte> scratch_;
};

}  // namespace welter::storage
