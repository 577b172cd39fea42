#include "storage/format/config.hpp"

#include <fmt/core.h>

#include <utility>

#include "base/bytes.hpp"
#include "storage/format/limits.hpp"

namespace welter::storage {
namespace {

constexpr std::string_view kKey = R"("quantization_config")";
constexpr std::string_view kMethod = R"("welter")";
/// Without Welter, diffusers stops at a method that it does not know, before it opens the weights, and prints its name.
constexpr std::string_view kMethodForDiffusers =
    R"("welter: this model is packed. Import welter.torch first, start the program with `welter run`, or restore )"
    R"(the model with `welter unpack`")";
constexpr std::string_view kSpace = " \t\r\n";
constexpr std::size_t kNowhere = std::string_view::npos;

/// Offsets in the text of a JSON object. A JSON library gives no offsets, and refuses the NaN that Python writes.
struct Outline {
  std::size_t members_end = 0;       ///< After the last member, or after the brace if there is none.
  std::size_t key_begin = kNowhere;  ///< This and the next two are of the last member with the wanted key.
  std::size_t value_begin = kNowhere;
  std::size_t value_end = kNowhere;

  [[nodiscard]] bool has_key() const { return value_begin != kNowhere; }
};

std::size_t closing_quote(std::string_view text, std::size_t opening) {
  std::size_t at = text.find_first_of("\"\\", opening + 1);
  while (at != kNowhere && text[at] == '\\') at = text.find_first_of("\"\\", at + 2);
  return at;
}

std::optional<Outline> outline_of(std::string_view text, std::string_view key) {
  const std::size_t brace = text.find_first_not_of(kSpace, text.starts_with("\xef\xbb\xbf") ? 3 : 0);
  if (brace == kNowhere || text[brace] != '{') return std::nullopt;
  const auto end_before = [&](std::size_t at) { return text.find_last_not_of(kSpace, at - 1) + 1; };
  Outline outline;
  std::string_view last_string;
  bool is_in_value = false;
  std::size_t depth = 1;
  for (std::size_t at = brace + 1; at < text.size(); ++at) {
    const char next = text[at];
    if (next == '"') {
      const std::size_t closing = closing_quote(text, at);
      if (closing == kNowhere) break;
      last_string = text.substr(at, closing + 1 - at);
      at = closing;
    } else if (depth == 1 && next == ':' && last_string == key) {
      outline.key_begin = last_string.data() - text.data();
      outline.value_begin = outline.value_end = at + 1;
      is_in_value = true;
    } else if (depth == 1 && (next == ',' || next == '}')) {
      if (std::exchange(is_in_value, false)) outline.value_end = end_before(at);
      if (next == ',') continue;
      outline.members_end = end_before(at);
      if (text.find_first_not_of(kSpace, at + 1) == kNowhere) return outline;
      break;
    } else if (next == '{' || next == '[') {
      ++depth;
    } else if ((next == '}' || next == ']') && --depth == 0) {
      break;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<EditedConfig> mark_config(std::string_view original) {
  const std::optional<Outline> outline = outline_of(original, kKey);
  if (!outline) return std::nullopt;
  EditedConfig edited = {std::string(original), {}};
  const auto insert = [&](std::size_t offset, const std::string& text) {
    edited.text.insert(offset, text);
    edited.insertions.push_back({static_cast<std::uint32_t>(offset), static_cast<std::uint32_t>(text.size())});
  };
  const bool is_for_diffusers = outline_of(original, R"("_diffusers_version")").value_or(Outline{}).has_key() ||
                                outline_of(original, R"("_class_name")").value_or(Outline{}).has_key();
  const std::string opening = fmt::format(R"( {{"quant_method": {}, "format_version": {})",
                                          is_for_diffusers ? kMethodForDiffusers : kMethod, kFormatVersion);
  if (!outline->has_key()) {
    const bool is_empty = original[outline->members_end - 1] == '{';
    insert(outline->members_end, fmt::format("{}\n  {}:{}}}", is_empty ? "" : ",", kKey, opening));
  } else {
    insert(outline->value_begin, opening + R"(, "original":)");
    insert(outline->value_end + edited.insertions[0].bytes, "}");
  }
  return edited;
}

std::vector<Insertion> find_mark(std::string_view text) {
  const std::optional<Outline> outer = outline_of(text, kKey);
  if (!outer || !outer->has_key()) return {};
  const std::string_view value = text.substr(outer->value_begin, outer->value_end - outer->value_begin);
  const auto member = [&](std::string_view key) { return outline_of(value, key).value_or(Outline{}); };
  const Outline method = member(R"("quant_method")");
  if (!method.has_key() || !member(R"("format_version")").has_key()) return {};
  const std::string_view up_to_method = value.substr(0, method.value_end);
  if (!up_to_method.ends_with(kMethod) && !up_to_method.ends_with(kMethodForDiffusers)) return {};
  const auto from = [](std::size_t begin, std::size_t end) {
    return Insertion{static_cast<std::uint32_t>(begin), static_cast<std::uint32_t>(end - begin)};
  };
  if (const Outline original = member(R"("original")"); original.has_key()) {
    return {from(outer->value_begin, outer->value_begin + original.value_begin),
            from(outer->value_begin + original.value_end, outer->value_end)};
  }
  // The whole member goes, with the comma before it, or else with the one after it.
  const std::size_t before = text.find_last_not_of(kSpace, outer->key_begin - 1);
  if (text[before] == ',') return {from(text.find_last_not_of(kSpace, before - 1) + 1, outer->value_end)};
  const std::size_t after = text.find_first_not_of(kSpace, outer->value_end);
  return {from(before + 1, text[after] == ',' ? after + 1 : outer->value_end)};
}

std::string remove_insertions(std::string_view edited, const std::vector<Insertion>& insertions) {
  std::string original;
  std::uint64_t kept_from = 0;
  for (const Insertion& insertion : insertions) {
    const std::uint64_t end = std::uint64_t{insertion.offset} + insertion.bytes;
    expect(insertion.offset >= kept_from && end <= edited.size(), "its edits do not fit it");
    original += edited.substr(kept_from, insertion.offset - kept_from);
    kept_from = end;
  }
  return original += edited.substr(kept_from);
}

}  // namespace welter::storage
