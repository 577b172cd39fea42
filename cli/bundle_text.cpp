#include "bundle_text.hpp"
#include "base/text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <map>
#include <nlohmann/json.hpp>

namespace welter::cli {
namespace {

using Json = nlohmann::json;

std::string sizes_text(double original_bytes, double stored_bytes) {
  const std::string percent = original_bytes > 0 ? fmt::format(" ({:.1f}%)", 100 * stored_bytes / original_bytes) : "";
  return fmt::format("{} stored as {}{}", size_text(original_bytes), size_text(stored_bytes), percent);
}

/// "layers.12.mlp" becomes "layers.*.mlp".
std::string without_numbers(const std::string& name) {
  std::string pattern;
  for (std::size_t first = 0; first <= name.size();) {
    const std::size_t end = std::min(name.find('.', first), name.size());
    const std::string part = name.substr(first, end - first);
    pattern += !part.empty() && part.find_first_not_of("0123456789") == std::string::npos ? "*" : part;
    if (end < name.size()) pattern += '.';
    first = end + 1;
  }
  return pattern;
}

/// Tensors that are alike in all but their values.
struct Row {
  std::string name;
  const Json* first = nullptr;
  int tensors = 0;
  double stored_bits = 0;  ///< This and the next are sums over the tensors.
  std::array<double, 2> layout_bits = {};
  std::int64_t patches = 0;
  std::int64_t verbatim_tiles = 0;

  static constexpr std::array kLayouts = {"palette", "huffman"};

  void add(const Json& tensor) {
    if (tensors++ == 0) first = &tensor;
    stored_bits += tensor["stored_bits"].get<double>();
    if (!tensor.contains("resident")) return;
    const Json& layouts = tensor["resident"]["layouts"];
    for (std::size_t at = 0; at < kLayouts.size(); ++at) layout_bits[at] += layouts[kLayouts[at]]["bits"].get<double>();
    patches += layouts["palette"]["patches"].get<std::int64_t>();
    verbatim_tiles += layouts["palette"]["verbatim_tiles"].get<std::int64_t>();
  }

  [[nodiscard]] std::string text(bool has_values) const {
    const Json& tensor = *first;
    std::string shape = fmt::format("{}", fmt::join(tensor["shape"].get<std::vector<std::uint64_t>>(), "x"));
    std::string line =
        fmt::format("{:>5} {:<8} {:<14} {:<9} {:>6.2f} ", tensors, tensor["dtype"].get<std::string>(),
                    shape.empty() ? "scalar" : shape, tensor["storage"].get<std::string>(), stored_bits / tensors);
    std::string why;
    if (tensor.contains("resident")) {
      const auto layout = tensor["resident"]["layout"].get<std::string>();
      line += fmt::format("{:>7.2f} {:>7.2f} {:>8} {:>8}  {:<8}", layout_bits[0] / tensors, layout_bits[1] / tensors,
                          patches, verbatim_tiles, layout);
      if (layout == "dense") why = "  (palette would save under 3%)";
    } else if (has_values) {
      line += fmt::format("{:35}{:<8}", "", "as is");
    }
    return line + printable(tensors > 1 ? name : tensor["name"].get<std::string>()) + why;
  }
};

std::string tensor_table(const Json& tensors, bool lists_every_tensor, bool has_values) {
  std::vector<Row> rows;
  std::map<std::string, std::size_t> row_of_kind;
  for (const Json& tensor : tensors) {
    const std::string name = without_numbers(tensor["name"]);
    const Json kind = {name, tensor["dtype"], tensor["shape"], tensor["storage"],
                       tensor.value("/resident/layout"_json_pointer, "")};
    const std::size_t row =
        lists_every_tensor ? rows.size() : row_of_kind.try_emplace(kind.dump(), rows.size()).first->second;
    if (row == rows.size()) rows.push_back({name});
    rows[row].add(tensor);
  }
  std::string text = fmt::format("{:40}{:-^22}\n{:>5} {:<8} {:<14} {:<9} {:>6} {:>7} {:>7} {:>8} {:>8}  {:<8}{}\n", "",
                                 " bits a value ", "count", "dtype", "shape", "storage", "stored", "palette", "huffman",
                                 "patches", "verbatim", "layout", "tensor");
  if (!has_values)
    text = fmt::format("{:>5} {:<8} {:<14} {:<9} {:>6} {}\n", "count", "dtype", "shape", "storage", "bits", "tensor");
  for (const Row& row : rows) text += row.text(has_values) + '\n';
  return text + '\n';
}

}  // namespace

std::string size_text(double bytes) {
  if (bytes < 1000) return fmt::format("{:.0f} B", bytes);
  const char* prefix = "kMGT";
  for (bytes /= 1000; bytes >= 999.95 && prefix[1] != '\0'; bytes /= 1000) ++prefix;
  return fmt::format("{:.1f} {}B", bytes, *prefix);
}

std::string summary(const Report& report, bool is_part) {
  const auto original_bytes = static_cast<double>(report.original_bytes);
  const std::string sizes =
      is_part ? size_text(original_bytes) : sizes_text(original_bytes, static_cast<double>(report.stored_bytes));
  return fmt::format("{} file{}, {}, in {:.2f} s", report.files.size(), report.files.size() == 1 ? "" : "s", sizes,
                     report.seconds);
}

std::string describe_inspection(const std::string& json, bool lists_every_tensor, bool has_values) {
  const Json found = Json::parse(json);
  std::string text = found["tensors"].empty() ? "" : tensor_table(found["tensors"], lists_every_tensor, has_values);
  text += fmt::format("{:>10} {:>10}  {:<8} file\n", "original", "stored", "storage");
  for (const Json& file : found["files"]) {
    text += fmt::format("{:>10} {:>10}  {:<8} {}\n", size_text(file["original_bytes"]), size_text(file["stored_bytes"]),
                        file["storage"].get<std::string>(), printable(file["path"].get<std::string>()));
  }
  if (found.contains("base_sha256")) text += fmt::format("\nBase: SHA-256 {}", found["base_sha256"].get<std::string>());
  for (const Json& place : found.value("base_places", Json::array()))
    text += "\n  was at " + printable(place.get<std::string>());
  return text + fmt::format("\n{}: {}",
                            found["is_bundle"].get<bool>() ? "A bundle" : "Not packed yet; packing would give",
                            sizes_text(found["original_bytes"], found["stored_bytes"]));
}

}  // namespace welter::cli
