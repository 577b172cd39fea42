#include "storage/containers/pickle.hpp"

#include <array>
#include <charconv>
#include <map>
#include <optional>

#include "storage/format/limits.hpp"

namespace welter::storage {
namespace {

using Found = std::function<void(Range)>;

/// No name or key that matters here is longer.
constexpr std::uint64_t kLongestText = 64;

/// The bytes in an element of PyTorch's storage class of this name, or 0 if there is no such class.
std::uint64_t storage_element_bytes(std::string_view name) {
  static const std::map<std::string_view, std::uint64_t> kinds = {
      {"Untyped", 1},  {"Byte", 1},     {"Char", 1},   {"Bool", 1},     {"QInt8", 1},        {"QUInt8", 1},
      {"QUInt4x2", 1}, {"QUInt2x4", 1}, {"Half", 2},   {"BFloat16", 2}, {"Short", 2},        {"Float", 4},
      {"Int", 4},      {"QInt32", 4},   {"Double", 8}, {"Long", 8},     {"ComplexFloat", 8}, {"ComplexDouble", 16}};
  constexpr std::string_view kSuffix = "Storage";
  if (!name.ends_with(kSuffix)) return 0;
  const auto kind = kinds.find(name.substr(0, name.size() - kSuffix.size()));
  return kind == kinds.end() ? 0 : kind->second;
}

/// The bytes in an element of the NumPy type with this code, such as "f4", or 0 if it is no such code.
std::uint64_t numpy_element_bytes(std::string_view code) {
  if (code.size() < 2 || std::string_view("biufcmMOSUV").find(code[0]) == std::string_view::npos) return 0;
  std::uint32_t size = 0;
  if (std::from_chars(&code[1], code.data() + code.size(), size).ptr != code.data() + code.size()) return 0;
  return std::uint64_t{size} * (code[0] == 'U' ? 4 : 1);
}

/// The name of the class that joblib pickles in an array's place, and then those of its fields that matter, in order.
constexpr auto kJoblibNames = std::to_array<std::string_view>(
    {"NumpyArrayWrapper", "shape", "order", "dtype", "allow_mmap", "numpy_array_alignment_bytes"});

/// Turns one pickle's opcodes into the few tokens that tell where arrays are.
class Scanner {
 public:
  enum class Token { text, number, build, stop };

  Scanner(Cursor& in, const Found& found) : in_(in), found_(found) {}

  /// The last short string, or the last name of a class or function. A reference to an earlier object stands for the
  /// last text of that object, which for a class is its name and for a NumPy type is its code.
  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] std::uint64_t number() const { return number_; }

  Token next() {
    while (true) {
      if (const std::optional<Token> token = step()) return *token;
    }
  }

  void skip_to_end() {
    while (next() != Token::stop) {
    }
  }

 private:
  /// The comments give the names that Python's `pickletools` has for the opcodes.
  std::optional<Token> step() {
    const auto opcode = in_.read<std::uint8_t>();
    switch (opcode) {
      case '.':  // STOP
        return Token::stop;
      case 'b':  // BUILD
        return Token::build;
      case 'K':  // BININT1
        return read_number<std::uint8_t>();
      case 'M':  // BININT2
        return read_number<std::uint16_t>();
      case 'J':  // BININT
        return read_number<std::uint32_t>();
      case 'U':   // SHORT_BINSTRING
      case 0x8c:  // SHORT_BINUNICODE
        return read_text(in_.read<std::uint8_t>());
      case 'X':  // BINUNICODE
        return read_text(in_.read<std::uint32_t>());
      case 0x8d:  // BINUNICODE8
        return read_text(in_.read<std::uint64_t>());
      case 'c':  // GLOBAL, with a line for the module and one for the name
      case 'i':  // INST
        read_line();
        return read_line();
      case 'T':  // BINSTRING, which holds Python 2's bytes
      case 'B':  // BINBYTES
        found_(in_.skip(in_.read<std::uint32_t>()));
        break;
      case 0x8e:  // BINBYTES8
      case 0x96:  // BYTEARRAY8
        found_(in_.skip(in_.read<std::uint64_t>()));
        break;
      case 'q':  // BINPUT
        remember(in_.read<std::uint8_t>());
        break;
      case 'r':  // LONG_BINPUT
        remember(in_.read<std::uint32_t>());
        break;
      case 0x94:  // MEMOIZE
        remember(memoized_++);
        break;
      case 'h':  // BINGET
        return recall(in_.read<std::uint8_t>());
      case 'j':  // LONG_BINGET
        return recall(in_.read<std::uint32_t>());
      default:
        skip_argument(opcode);
    }
    return std::nullopt;
  }

  void skip_argument(std::uint8_t opcode) {
    const auto is_among = [&](std::string_view opcodes) {
      return opcodes.find(static_cast<char>(opcode)) != std::string_view::npos;
    };
    if (is_among("G\x95")) {  // BINFLOAT, FRAME
      in_.skip(8);
    } else if (is_among("\x80\x82")) {  // PROTO, EXT1
      in_.skip(1);
    } else if (is_among("\x83\x84")) {  // EXT2, EXT4
      in_.skip(opcode == 0x83 ? 2 : 4);
    } else if (is_among("C\x8a")) {  // SHORT_BINBYTES, LONG1
      in_.skip(in_.read<std::uint8_t>());
    } else if (is_among("\x8b")) {  // LONG4
      in_.skip(in_.read<std::uint32_t>());
    } else if (is_among("FILPSVgp")) {  // The opcodes of protocol 0 that take a line of text
      read_line();
    } else {
      constexpr std::string_view kWithoutArgument =
          "()012NQR]adelostu}\x81\x85\x86\x87\x88\x89\x8f\x90\x91\x92\x93\x97\x98";
      expect(is_among(kWithoutArgument), "an opcode is unknown");
    }
  }

  template <class T>
  Token read_number() {
    number_ = in_.read<T>();
    return Token::number;
  }

  Token read_text(std::uint64_t bytes) {
    text_ = text_of(in_.take(std::min(bytes, kLongestText)));
    in_.skip(bytes - text_.size());
    return Token::text;
  }

  Token read_line() {
    text_.clear();
    for (char letter = in_.read<char>(); letter != '\n'; letter = in_.read<char>()) {
      if (text_.size() < kLongestText) text_ += letter;
    }
    return Token::text;
  }

  /// A pickle may hold millions of strings, so only the words that are looked for are kept.
  void remember(std::uint64_t index) {
    const bool matters = storage_element_bytes(text_) > 0 || numpy_element_bytes(text_) > 0 ||
                         std::ranges::count(kJoblibNames, text_) > 0;
    if (matters && memo_.size() < kMaxTensors) memo_[index] = text_;
  }

  Token recall(std::uint64_t index) {
    const auto known = memo_.find(index);
    text_ = known == memo_.end() ? "" : known->second;
    return Token::text;
  }

  Cursor& in_;
  const Found& found_;
  std::string text_;
  std::uint64_t number_ = 0;
  std::uint64_t memoized_ = 0;
  std::map<std::uint64_t, std::string> memo_;
};

using Token = Scanner::Token;

Range skip_elements(Cursor& in, std::uint64_t count, std::uint64_t element_bytes) {
  expect(element_bytes > 0 && count <= in.remaining() / element_bytes, "an array runs past the end");
  return in.skip(count * element_bytes);
}

/// joblib pickles a wrapper with an array's shape and type, and writes the array itself after the wrapper's BUILD.
class JoblibArray {
 public:
  /// Takes each token from the wrapper's name on. Returns true at the wrapper's end.
  bool take(Token token, const Scanner& scanner) {
    if (token == Token::text && field_ + 1 < kJoblibNames.size() && scanner.text() == kJoblibNames.at(field_ + 1)) {
      ++field_;
    } else if (token == Token::text && field_ == kDtype && element_bytes_ == 0) {
      element_bytes_ = numpy_element_bytes(scanner.text());
      holds_objects_ = scanner.text().starts_with('O');
    } else if (token == Token::number && field_ == kShape) {
      elements_ *= scanner.number();
    } else if (token == Token::number && field_ == kAlignment) {
      is_padded_ = true;
    }
    return token == Token::build && field_ > kDtype;
  }

  void read(Cursor& in, const Found& found) const {
    if (holds_objects_) return Scanner(in, found).skip_to_end();  // Such an array is a pickle of its own.
    if (is_padded_) in.skip(in.read<std::uint8_t>());
    found(skip_elements(in, elements_, element_bytes_));
  }

 private:
  /// Indices into `kJoblibNames`.
  static constexpr std::size_t kShape = 1;
  static constexpr std::size_t kDtype = 3;
  static constexpr std::size_t kAlignment = 5;

  std::size_t field_ = 0;
  std::uint64_t elements_ = 1;
  std::uint64_t element_bytes_ = 0;
  bool holds_objects_ = false;
  bool is_padded_ = false;
};

/// Reads one pickle, and returns its last text.
std::string read_pickle(Cursor& in, const Found& found) {
  Scanner scanner(in, found);
  std::optional<JoblibArray> array;
  for (Token token = scanner.next(); token != Token::stop; token = scanner.next()) {
    if (token == Token::text && scanner.text() == kJoblibNames[0]) array.emplace();
    if (array && array->take(token, scanner)) {
      array->read(in, found);
      array.reset();
    }
  }
  return scanner.text();
}

/// Reads one pickle, and calls `take` with each of its texts.
void for_each_text(Cursor& in, const Found& found, const std::function<void(const std::string&)>& take) {
  Scanner scanner(in, found);
  for (Token token = scanner.next(); token != Token::stop; token = scanner.next()) {
    if (token == Token::text) take(scanner.text());
  }
}

/// A storage is written as its number of elements and then the elements.
void read_storage(Cursor& in, std::uint64_t element_bytes, const Found& found) {
  found(skip_elements(in, in.read<std::uint64_t>(), element_bytes));
}

/// `torch.save` wrote five pickles: a magic number, a version, facts about the machine, the saved object, and the keys
/// of its storages. The storages follow in the order of those keys. In the object, a storage's class precedes its key.
void read_torch_file(Cursor& in, const Found& found) {
  for (int pickle = 0; pickle < 3; ++pickle) Scanner(in, found).skip_to_end();
  std::map<std::string, std::uint64_t> element_bytes_by_key;
  std::uint64_t element_bytes = 0;
  for_each_text(in, found, [&](const std::string& text) {
    expect(element_bytes_by_key.size() < kMaxTensors, "it has too many storages");
    if (element_bytes > 0) element_bytes_by_key.try_emplace(text, element_bytes);
    element_bytes = storage_element_bytes(text);
  });
  std::vector<std::uint64_t> element_bytes_in_order;
  for_each_text(in, found, [&](const std::string& key) {
    const auto storage = element_bytes_by_key.extract(key);
    expect(!storage.empty(), "a storage's class is unknown");
    element_bytes_in_order.push_back(storage.mapped());
  });
  for (const std::uint64_t bytes : element_bytes_in_order) read_storage(in, bytes, found);
}

bool sees_torch_file(Cursor& in) {
  constexpr std::string_view kMagicNumber = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";
  constexpr std::uint64_t kProtoBytes = 2;
  constexpr std::uint64_t kFrameBytes = 9;  // From protocol 4 on.
  return in.sees(kMagicNumber, kProtoBytes) || in.sees(kMagicNumber, kProtoBytes + kFrameBytes);
}

}  // namespace

bool sees_pickle(Cursor& in) {
  return in.sees("\x80\x02") || in.sees("\x80\x03") || in.sees("\x80\x04") || in.sees("\x80\x05");
}

void read_pickles(Cursor& in, const Found& found) {
  while (sees_pickle(in)) {
    if (sees_torch_file(in)) {
      read_torch_file(in, found);
    } else if (const std::uint64_t element_bytes = storage_element_bytes(read_pickle(in, found)); element_bytes > 0) {
      // In PyTorch's first format, a tar archive, each storage follows a pickle that ends with its class.
      read_storage(in, element_bytes, found);
    }
  }
}

}  // namespace welter::storage
