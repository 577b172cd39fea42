// Plans: the schedules that tuning found faster than the built-in rule, and their files. docs/tuning.md has the format.
#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "welter/product.hpp"

#pragma GCC visibility push(default)
namespace welter {

/// The products that share an entry of a plan.
struct PlanKey {
  std::int64_t tokens = 1;  ///< The last count of a range.
  Layout layout = Layout::dense;
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  /// The first; or 0 if `tokens` is a power of two that stands for every count above the one before.
  std::int64_t first_tokens = 0;

  /// For the counts between the powers of two around `tokens`.
  static PlanKey of(const MatrixInfo& matrix, std::int64_t tokens);
  /// The same matrices, for the counts from `first` to `last`.
  [[nodiscard]] PlanKey between(std::int64_t first, std::int64_t last) const;
  [[nodiscard]] std::int64_t fewest_tokens() const { return first_tokens != 0 ? first_tokens : tokens / 2 + 1; }
  auto operator<=>(const PlanKey&) const = default;
};

struct Choice {
  Schedule schedule;  ///< With `pdl` off: only the caller knows whether it is safe.
  /// If not 0, `DecodeAhead` runs the pipeline's first step on this many SMs. A caller that does not decode ahead
  /// should use `default_schedule` in place of such a choice.
  std::int32_t decode_multiprocessors = 0;

  bool operator==(const Choice&) const = default;
};

/// "huffman 14336x4096".
std::string describe(const PlanKey& key);
/// The schedule's line, and how it decodes ahead.
std::string describe(const Choice& choice, Layout layout);

struct Plan {
  std::string gpu;                      ///< As `GpuProperties::name`.
  std::map<PlanKey, Choice> choices{};  ///< Ranges of one layout and shape must not overlap.

  /// Nothing where `default_schedule` applies: there is no entry, or this matrix's tiles are too large for it.
  [[nodiscard]] std::optional<Choice> find(const MatrixInfo& matrix, std::int64_t tokens,
                                           const GpuProperties& properties) const;
  /// Returns those products to the built-in rule. An entry that covers others too keeps them.
  void erase(const PlanKey& key);
  bool operator==(const Plan&) const = default;
};

/// Throws, naming the field, on a file that is not a valid plan.
Plan read_plan(const std::filesystem::path& path);

/// Makes the folder if need be. The file is replaced whole or not at all.
void write_plan(const Plan& plan, const std::filesystem::path& path);

/// Where a GPU's plan lies in the user's cache folder.
std::filesystem::path cached_plan_path(const GpuProperties& gpu);

/// The plan to run with: the one at `path`, or else the cached one. It is empty if none is cached, and also, after a
/// call of `warn`, if the file is for another GPU.
Plan load_plan(const GpuProperties& gpu, const std::optional<std::filesystem::path>& path,
               const std::function<void(const std::string& message)>& warn);

}  // namespace welter
#pragma GCC visibility pop
