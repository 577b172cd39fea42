#include "bundle/containers.hpp"

#include <algorithm>
#include <array>

#include "base/host_device.hpp"
#include "bundle/limits.hpp"

namespace welter::bundle {
namespace {

using codec::expect;

constexpr std::uint64_t kSmallestArrayBytes = 4096;
/// Each may have a gap before it, and both become segments.
constexpr std::size_t kMostArrays = kMaxTensors / 2 - 1;
constexpr int kDeepestNesting = 32;

/// Reads small fields from anywhere in a file. Throws `Damaged` rather than pass its end.
class Cursor {
 public:
  explicit Cursor(const Source& source, std::uint64_t offset = 0) : source_(source) { skip(offset); }

  [[nodiscard]] std::uint64_t offset() const { return offset_; }
  void skip(std::uint64_t count) {
    expect(count <= source_.size() - offset_, "a field runs past the end");
    offset_ += count;
  }
  Bytes take(std::uint64_t count) {
    constexpr std::uint64_t kWindowBytes = 4096;
    const std::uint64_t first = offset_;
    skip(count);
    if (offset_ > window_offset_ + window_.size()) {
      window_offset_ = first;
      window_ = source_.view(first, std::min(std::max(count, kWindowBytes), source_.size() - first), scratch_);
    }
    return window_.subspan(first - window_offset_, count);
  }
  template <std::integral T>
  T read() {
    return codec::load<T>(take(sizeof(T)).data());
  }
  /// Passes over `text` if it comes next.
  bool accept(std::string_view text) {
    if (source_.size() - offset_ < text.size()) return false;
    if (codec::text_of(take(text.size())) == text) return true;
    offset_ -= text.size();
    return false;
  }

 private:
  const Source& source_;
  std::uint64_t offset_ = 0;
  std::uint64_t window_offset_ = 0;
  Bytes window_;
  std::vector<std::byte> scratch_;
};

class Finder {
 public:
  explicit Finder(const Source& source) : source_(source) {}

  std::vector<Range> find() && {
    try {
      Cursor in(source_);
      if (in.accept("PK\3\4")) {
        read_zip();
      } else if (in.accept("GGUF")) {
        read_gguf(in);
      } else if (in.accept("\x08")) {  // An ONNX model starts with its version, which is field 1.
        read_varint(in);
        read_message(in, Message::model, source_.size(), 0);
      } else if (const std::uint64_t header_bytes = npy_header_bytes(0); header_bytes > 0) {
        add(header_bytes, source_.size() - header_bytes);
      }
    } catch (const codec::Damaged&) {  // NOLINT(bugprone-empty-catch): it only packs less well.
    }
    std::ranges::sort(arrays_, {}, [](const Range& array) { return std::pair(array.offset, array.bytes); });
    std::uint64_t end = 0;
    std::erase_if(arrays_, [&](const Range& array) {
      if (array.offset < end) return true;
      end = array.offset + array.bytes;
      return false;
    });
    return std::move(arrays_);
  }

 private:
  void add(std::uint64_t offset, std::uint64_t bytes) {
    expect(offset <= source_.size() && bytes <= source_.size() - offset && arrays_.size() < kMostArrays,
           "an array is out of range");
    if (bytes >= kSmallestArrayBytes) arrays_.push_back({offset, bytes});
  }

  /// 0 if no `.npy` file starts there.
  [[nodiscard]] std::uint64_t npy_header_bytes(std::uint64_t offset) const {
    Cursor in(source_, offset);
    if (!in.accept("\x93NUMPY")) return 0;
    const bool is_first_version = in.read<std::uint16_t>() == 1;
    in.skip(is_first_version ? in.read<std::uint16_t>() : in.read<std::uint32_t>());
    return in.offset() - offset;
  }

  // ---- Zip. Only the directory at the end has the sizes, since writers stream their members.

  [[nodiscard]] std::uint64_t find_zip_directory() const {
    constexpr std::uint64_t kLongestEnd = 22 + 0xffff + 20;
    const std::uint64_t tail = source_.size() - std::min(source_.size(), kLongestEnd);
    Cursor last(source_, tail);
    const std::string_view text = codec::text_of(last.take(source_.size() - tail));
    const std::size_t end = text.rfind("PK\5\6");
    expect(end != std::string_view::npos, "it has no directory");
    const bool is_zip64 = end >= 20 && text.substr(end - 20).starts_with("PK\6\7");
    if (!is_zip64) return Cursor(source_, tail + end + 16).read<std::uint32_t>();
    Cursor record(source_, Cursor(source_, tail + end - 12).read<std::uint64_t>());
    record.skip(48);
    return record.read<std::uint64_t>();
  }

  void read_zip() {
    for (Cursor in(source_, find_zip_directory()); in.accept("PK\1\2");) {
      in.skip(6);
      const bool is_stored = in.read<std::uint16_t>() == 0;
      in.skip(8);
      std::uint64_t stored_bytes = in.read<std::uint32_t>();
      std::uint64_t bytes = in.read<std::uint32_t>();
      const std::array lengths = {in.read<std::uint16_t>(), in.read<std::uint16_t>(), in.read<std::uint16_t>()};
      in.skip(8);
      std::uint64_t offset = in.read<std::uint32_t>();
      in.skip(lengths[0]);
      for (codec::ByteReader extras(in.take(lengths[1])); extras.remaining() >= 4;) {
        const bool is_zip64 = extras.read<std::uint16_t>() == 1;
        codec::ByteReader extra(extras.take(extras.read<std::uint16_t>()));
        for (std::uint64_t* field : {&bytes, &stored_bytes, &offset}) {
          if (is_zip64 && *field == 0xffffffff) *field = extra.read<std::uint64_t>();
        }
      }
      in.skip(lengths[2]);
      if (!is_stored || bytes < kSmallestArrayBytes) continue;
      Cursor member(source_, offset);
      member.skip(26);
      const std::uint64_t name_bytes = member.read<std::uint16_t>();
      member.skip(name_bytes + member.read<std::uint16_t>());
      const std::uint64_t header_bytes = std::min(npy_header_bytes(member.offset()), bytes);
      add(member.offset() + header_bytes, bytes - header_bytes);
    }
  }

  // ---- GGUF, from version 2 on. A tensor reaches to the next one's start, so no table of its many types is needed.

  static constexpr std::uint32_t kGgufU32 = 4;
  static constexpr std::uint32_t kGgufString = 8;

  // NOLINTNEXTLINE(misc-no-recursion): no deeper than kDeepestNesting.
  static void skip_gguf_values(Cursor& in, std::uint32_t type, std::uint64_t count, int depth) {
    constexpr std::array kBytes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    expect(type < kBytes.size() && count <= kMaxFileBytes && depth < kDeepestNesting, "a value is unknown");
    if (kBytes[type] > 0) return in.skip(count * kBytes[type]);
    for (; count > 0; --count) {
      if (type == kGgufString) {
        in.skip(in.read<std::uint64_t>());
      } else {
        const auto inner_type = in.read<std::uint32_t>();
        skip_gguf_values(in, inner_type, in.read<std::uint64_t>(), depth + 1);
      }
    }
  }

  void read_gguf(Cursor& in) {
    in.skip(4);
    const auto tensors = in.read<std::uint64_t>();
    expect(tensors <= kMostArrays, "it has too many tensors");
    std::uint64_t alignment = 32;
    for (auto keys = in.read<std::uint64_t>(); keys > 0; --keys) {
      constexpr std::string_view kAlignmentKey = "general.alignment";
      const auto key_bytes = in.read<std::uint64_t>();
      const bool is_alignment = key_bytes == kAlignmentKey.size() && in.accept(kAlignmentKey);
      if (!is_alignment) in.skip(key_bytes);
      const auto type = in.read<std::uint32_t>();
      if (is_alignment && type == kGgufU32) {
        alignment = std::max(in.read<std::uint32_t>(), 1U);
      } else {
        skip_gguf_values(in, type, 1, 0);
      }
    }
    std::vector<std::uint64_t> starts;
    while (starts.size() < tensors) {
      in.skip(in.read<std::uint64_t>());
      in.skip(std::uint64_t{8} * in.read<std::uint32_t>() + 4);
      starts.push_back(std::min(in.read<std::uint64_t>(), kMaxFileBytes));
    }
    std::ranges::sort(starts);
    const std::uint64_t data = round_up(in.offset(), alignment);
    for (std::size_t at = 0; at < starts.size(); ++at) {
      add(data + starts[at], (at + 1 < starts.size() ? data + starts[at + 1] : source_.size()) - data - starts[at]);
    }
  }

  // ---- ONNX: protocol buffers, of which only the fields that lead to tensors are followed.

  enum class Message { model, graph, node, attribute, tensor, values };

  static std::uint64_t read_varint(Cursor& in) {
    std::uint64_t number = 0;
    for (int shift = 0;; shift += 7) {
      expect(shift < 64, "a number is too long");
      const auto byte = in.read<std::uint8_t>();
      number |= std::uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return number;
    }
  }

  // NOLINTNEXTLINE(misc-no-recursion): no deeper than kDeepestNesting.
  void read_message(Cursor& in, Message message, std::uint64_t end, int depth) {
    struct Field {
      Message of;
      std::uint64_t number;
      Message holds;
    };
    using enum Message;
    static constexpr auto kFields = std::to_array<Field>({{model, 7, graph},
                                                          {graph, 1, node},
                                                          {graph, 5, tensor},
                                                          {node, 5, attribute},
                                                          {attribute, 5, tensor},
                                                          {attribute, 6, graph},
                                                          {tensor, 4, values},
                                                          {tensor, 9, values}});
    expect(depth < kDeepestNesting, "it nests too deep");
    while (in.offset() < end) {
      const std::uint64_t key = read_varint(in);
      const std::uint64_t wire_type = key % 8;
      expect(wire_type <= 2 || wire_type == 5, "a field's type is unknown");
      const std::uint64_t number = wire_type == 1 ? 8 : wire_type == 5 ? 4 : read_varint(in);
      if (wire_type == 0) continue;
      expect(in.offset() <= end && number <= end - in.offset(), "a field runs past its message");
      const auto* field = std::ranges::find_if(kFields, [&](const Field& known) {
        return wire_type == 2 && known.of == message && known.number == key / 8;
      });
      if (field != kFields.end() && field->holds != values && number >= kSmallestArrayBytes) {
        read_message(in, field->holds, in.offset() + number, depth + 1);
        continue;
      }
      if (field != kFields.end()) add(in.offset(), number);
      in.skip(number);
    }
  }

  const Source& source_;
  std::vector<Range> arrays_;
};

}  // namespace

std::vector<Range> find_arrays(const Source& source) { return Finder(source).find(); }

}  // namespace welter::bundle
