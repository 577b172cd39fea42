// Marking a model's config.json, so that transformers hands the weights to Welter.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace welter::storage {

/// Added text, by its place in the edited file.
struct Insertion {
  std::uint32_t offset = 0;
  std::uint32_t bytes = 0;
};

struct EditedConfig {
  std::string text;
  std::vector<Insertion> insertions;  ///< In order.
};

/// Adds Welter's `quantization_config`, around any that is there. Nothing if the text is not a JSON object.
/// It only inserts, so every original byte stays: the layout, and the NaN and Infinity that Python writes.
std::optional<EditedConfig> mark_config(std::string_view original);

/// The insertions that make up that mark in a text, however it has been laid out since. None if it has no mark.
std::vector<Insertion> find_mark(std::string_view text);

/// Throws `Damaged` if the insertions do not fit the text.
std::string remove_insertions(std::string_view edited, const std::vector<Insertion>& insertions);

}  // namespace welter::storage
