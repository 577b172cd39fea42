// Names and paths in messages.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace welter {

#pragma GCC visibility push(default)
/// Text from a model, such as a tensor's name, made safe for a terminal: controls and invalid UTF-8 are escaped.
std::string printable(std::string_view text);
#pragma GCC visibility pop

/// Printable, in quotation marks, and cut short if it is very long.
std::string in_quotes(std::string_view name);
/// A path as printable text.
std::string shown(const std::filesystem::path& path);

}  // namespace welter
