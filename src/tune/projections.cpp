#include "tune/projections.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>

namespace welter {
namespace {

constexpr std::array<std::string_view, 9> kOrderInLayer = {"q_proj", "to_q",      "qkv_proj", "k_proj",   "v_proj",
                                                           "o_proj", "gate_proj", "up_proj",  "down_proj"};

bool mentions(std::string_view name, std::string_view part) { return name.find(part) != std::string_view::npos; }

bool is_expert(std::string_view name) { return mentions(name, ".experts."); }

bool is_embedding(std::string_view name) {
  return mentions(name, "embed_tokens") || mentions(name, "embeddings") || mentions(name, "tok_emb");
}

/// Sorts by the first number in a name, and then by the role. Tensors outside the layers come last.
auto place_of(std::string_view name) {
  const std::string digits(name.substr(std::min(name.find_first_of("0123456789"), name.size())));
  const auto* role = std::ranges::find_if(kOrderInLayer, [&](std::string_view part) { return mentions(name, part); });
  return std::tuple(digits.empty(), std::strtoull(digits.c_str(), nullptr, 10), role, name);
}

using Matrices = std::map<std::string, std::size_t, std::less<>>;

/// The group's tensors, if `name` is the first of them and they can be merged.
std::vector<std::size_t> siblings(const std::string& name, const MergeGroup& group, const Matrices& matrices,
                                  std::span<const TensorEntry> tensors) {
  const std::string ending = std::string(group.names.front()) + ".weight";
  if (!name.ends_with(ending)) return {};
  std::vector<std::size_t> found;
  for (const std::string_view part : group.names) {
    const auto sibling = matrices.find(name.substr(0, name.size() - ending.size()).append(part).append(".weight"));
    if (sibling == matrices.end()) return {};
    found.push_back(sibling->second);
    const auto& shape = tensors[found.back()].type.shape;
    const auto& first = tensors[found.front()].type.shape;
    if (group.is_gated ? shape != first : shape.back() != first.back()) return {};
  }
  return found;
}

}  // namespace

std::vector<Projection> projections_of(std::span<const TensorEntry> tensors, bool merges) {
  Matrices matrices;
  std::vector<std::string> names;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const auto& [name, type] = std::tie(tensors[index].name, tensors[index].type);
    if (type.dtype != "BF16" || type.bytes() == 0) continue;
    if (type.shape.size() != 2 && !(type.shape.size() == 3 && is_expert(name))) continue;
    if (matrices.emplace(name, index).second) names.push_back(name);
  }
  std::ranges::sort(names, {}, [](const std::string& name) { return place_of(name); });
  const bool has_head = std::ranges::any_of(names, [](const std::string& name) { return mentions(name, "lm_head"); });

  std::vector<Projection> projections;
  for (const std::string& name : names) {
    if (!matrices.contains(name)) continue;  // It was merged into an earlier one.
    Projection projection{.tensors = {matrices[name]},
                          .is_multiplied = !is_expert(name) && !(has_head && is_embedding(name))};
    for (const MergeGroup& group : merge_groups()) {
      const std::vector<std::size_t> parts = siblings(name, group, matrices, tensors);
      if (!merges || is_expert(name) || parts.empty()) continue;
      projection.tensors = parts;
      projection.epilogue = group.is_gated ? Epilogue::swiglu : Epilogue::none;
    }
    for (const std::size_t index : projection.tensors) matrices.erase(tensors[index].name);
    projections.push_back(std::move(projection));
  }
  return projections;
}

DenseMatrix read_projection(const TensorReader& reader, const Projection& projection, const Queue& queue) {
  return read_merged(reader, projection.tensors, projection.epilogue == Epilogue::swiglu, queue);
}

}  // namespace welter
