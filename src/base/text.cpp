#include "base/text.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

namespace welter {
namespace {

/// The length of the character that `text` starts with; 0 if it is not UTF-8, or would steer a terminal.
std::size_t inert_character_bytes(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= ' ' && lead != 0x7f ? 1 : 0;
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  char32_t code = lead & 0x7fU >> length;
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  const auto within = [code](char32_t first, char32_t last) { return code >= first && code <= last; };
  // The bound for two bytes also keeps out the C1 controls.
  const char32_t lowest = length == 2 ? 0xa0 : length == 3 ? 0x800 : 0x10000;
  const bool is_valid = within(lowest, 0x10ffff) && !within(0xd800, 0xdfff);
  const bool reorders = code == 0x61c || within(0x200e, 0x200f) || within(0x2028, 0x202e) || within(0x2066, 0x2069);
  return is_valid && !reorders ? length : 0;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const std::size_t length = inert_character_bytes(text);
    result += length > 0 ? std::string(text.substr(0, length))
                         : fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return result;
}

std::string in_quotes(std::string_view name) {
  constexpr std::size_t kLongest = 200;
  return '"' + printable(name.substr(0, kLongest)) + (name.size() > kLongest ? "...\"" : "\"");
}

std::string shown(const std::filesystem::path& path) { return printable(path.native()); }

}  // namespace welter
