// Little-endian fields in byte strings.
#pragma once

#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "welter/error.hpp"

namespace welter {

static_assert(std::endian::native == std::endian::little, "the stored format is read in place");

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

inline Bytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view text_of(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

template <std::integral T>
T integer_at(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

/// Stored data that breaks the format. The message is a clause; whoever knows the file's name adds it.
class Damaged : public Error {
 public:
  using Error::Error;
};

inline void expect(bool holds, const char* otherwise) {
  if (!holds) throw Damaged(otherwise);
}

/// Runs `action`, and names `subject` in the message of any damage that it finds.
template <class Action>
auto naming_damage(std::string_view subject, Action action) {
  try {
    return action();
  } catch (const Damaged& damage) {
    throw Error(std::string(subject) + " is damaged: " + damage.what());
  }
}

/// Reads fields in order, and throws `Damaged` rather than pass the end.
class ByteReader {
 public:
  explicit ByteReader(Bytes bytes) : bytes_(bytes) {}

  Bytes take(std::uint64_t count) {
    expect(count <= remaining(), "a field runs past the end of its record");
    position_ += count;
    return bytes_.subspan(position_ - count, count);
  }
  template <std::integral T>
  T read() {
    return integer_at<T>(take(sizeof(T)).data());
  }
  /// A 32-bit length, then that many bytes.
  std::string_view read_text() { return text_of(take(read<std::uint32_t>())); }

  [[nodiscard]] std::size_t position() const { return position_; }
  [[nodiscard]] std::size_t remaining() const { return bytes_.size() - position_; }

 private:
  Bytes bytes_;
  std::size_t position_ = 0;
};

/// Appends fields to a vector.
class ByteWriter {
 public:
  // Without some room to start with, GCC 12 warns of an overflow that cannot happen.
  explicit ByteWriter(std::vector<std::byte>& bytes) : bytes_(bytes) { bytes_.reserve(256); }

  void append(Bytes more) { bytes_.insert(bytes_.end(), more.begin(), more.end()); }
  template <std::integral T>
  void write(std::type_identity_t<T> value) {
    std::memcpy(extend(sizeof(T)), &value, sizeof(T));
  }
  void write_text(std::string_view text) {
    write<std::uint32_t>(text.size());
    append(bytes_of(text));
  }
  void align(std::size_t multiple) { extend((multiple - bytes_.size() % multiple) % multiple); }
  /// Adds zeros, and returns where they start.
  std::byte* extend(std::size_t count) {
    bytes_.resize(bytes_.size() + count);
    return bytes_.data() + bytes_.size() - count;
  }

 private:
  std::vector<std::byte>& bytes_;
};

/// The first `count` bytes of a buffer that only ever grows, so that a thread can use it again without clearing it.
inline MutableBytes scratch_of(std::vector<std::byte>& buffer, std::size_t count) {
  if (buffer.size() < count) buffer.resize(count);
  return {buffer.data(), count};
}

}  // namespace welter
