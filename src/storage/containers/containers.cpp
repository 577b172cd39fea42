#include "storage/containers/containers.hpp"

#include <algorithm>
#include <array>

#include "base/host_device.hpp"
#include "storage/containers/archive.hpp"
#include "storage/containers/cursor.hpp"
#include "storage/containers/pickle.hpp"
#include "storage/format/limits.hpp"

namespace welter::storage {
namespace {

/// Each array may have a gap before it, and both become segments.
constexpr std::size_t kMostArrays = kMaxTensors / 2 - 1;
/// Of GGUF's values and of ONNX's messages.
constexpr int kDeepestNesting = 32;
/// Of files in files, such as a `torch.save` file in a pickle in a zip archive.
constexpr int kDeepestFile = 4;
constexpr std::uint64_t kTarMarkOffset = 257;
/// A smaller array would not pay for a blob of its own.
constexpr std::uint64_t kSmallestArrayBytes = 4096;

class Finder {
 public:
  explicit Finder(const Source& source) : source_(source) {}

  std::vector<Range> find() && {
    read_file({0, source_.size()}, 0);
    std::ranges::sort(arrays_, {}, [](const Range& array) { return std::pair(array.offset, array.bytes); });
    std::uint64_t end = 0;
    std::erase_if(arrays_, [&](const Range& array) {
      if (array.offset < end) return true;
      end = array.end();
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

  // NOLINTBEGIN(misc-no-recursion): no deeper than kDeepestFile.

  /// Adds the arrays of the whole file, or of a file that lies `depth` levels inside it.
  void read_file(Range file, int depth) {
    if (file.bytes < kSmallestArrayBytes || depth > kDeepestFile) return;
    try {
      Cursor in(source_, file);
      if (in.sees("PK\3\4")) {
        for_each_stored_member(in, [&](Range member) { read_file_or_array(member, depth + 1); });
      } else if (in.sees("ustar", kTarMarkOffset)) {
        // The first releases of PyTorch saved tar archives. Most members of others are not arrays, and shrink best
        // together.
        for_each_stored_member(in, [&](Range member) { read_file(member, depth + 1); });
      } else if (sees_pickle(in)) {
        read_pickles(in, [&](Range bytes) { read_file_or_array(bytes, depth + 1); });
      } else if (in.accept("\x93NUMPY")) {
        const bool is_first_version = in.read<std::uint16_t>() == 1;
        in.skip(is_first_version ? in.read<std::uint16_t>() : in.read<std::uint32_t>());
        read_file_or_array(in.skip(in.remaining()), depth + 1);  // An array of objects is a pickle.
      } else if (depth == 0 && in.accept("GGUF")) {
        read_gguf(in);
      } else if (depth == 0 && in.accept("\x08")) {  // An ONNX model starts with its version, which is field 1.
        read_varint(in);
        read_message(in, Message::model, source_.size(), 0);
      }
    } catch (const Damaged&) {  // NOLINT(bugprone-empty-catch): it only packs less well.
    }
  }

  /// Bytes that are not a file with arrays are taken for an array themselves.
  void read_file_or_array(Range bytes, int depth) {
    const std::size_t known = arrays_.size();
    read_file(bytes, depth);
    if (arrays_.size() == known) add(bytes.offset, bytes.bytes);
  }

  // NOLINTEND(misc-no-recursion)

  // ---- GGUF, from version 2 on. A tensor reaches to the next one's start, so no table of its many types is needed.

  static constexpr std::uint32_t kGgufU32 = 4;
  static constexpr std::uint32_t kGgufString = 8;

  // NOLINTNEXTLINE(misc-no-recursion): no deeper than kDeepestNesting.
  static void skip_gguf_values(Cursor& in, std::uint32_t type, std::uint64_t count, int depth) {
    constexpr std::array kBytes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    expect(type < kBytes.size() && count <= kMaxFileBytes && depth < kDeepestNesting, "a value is unknown");
    if (kBytes[type] > 0) {
      in.skip(count * kBytes[type]);
      return;
    }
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

}  // namespace welter::storage
