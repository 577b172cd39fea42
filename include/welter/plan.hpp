// Plans: the schedules that tuning found faster than the built-in rule, and their files. See docs/reference/tuning.md.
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

/// The products that one entry of a plan applies to.
struct PlanKey {
  std::int64_t tokens = 1;  ///< The last token count of the range.
  Layout layout = Layout::dense;
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  /// The first token count of the range. It is 0 if `tokens` is a power of two and the range starts just above the
  /// power of two before it.
  std::int64_t first_tokens = 0;

  /// The key for the counts above one power of two and up to the next, which include `tokens`.
  static PlanKey of(const MatrixInfo& matrix, std::int64_t tokens);
  /// The key of the same matrices, for the counts from `first` to `last`.
  [[nodiscard]] PlanKey between(std::int64_t first, std::int64_t last) const;
  [[nodiscard]] std::int64_t fewest_tokens() const { return first_tokens != 0 ? first_tokens : tokens / 2 + 1; }
  auto operator<=>(const PlanKey&) const = default;
};

struct Choice {
  Schedule schedule;  ///< Its `pdl` is off, since only the caller knows whether that is safe.
  /// If not 0, a `Pass` runs the pipeline's first step ahead of time on this many SMs. Outside a pass, such a product
  /// follows the built-in rule.
  std::int32_t decode_multiprocessors = 0;

  bool operator==(const Choice&) const = default;
};

struct Plan {
  std::string gpu;                      ///< The `GpuProperties::name` of the GPU that it was tuned on.
  std::map<PlanKey, Choice> choices{};  ///< Ranges of one layout and shape must not overlap.

  /// Returns nothing where the built-in rule applies: if there is no entry, or this matrix's tiles are too large for
  /// it.
  [[nodiscard]] std::optional<Choice> find(const MatrixInfo& matrix, std::int64_t tokens,
                                           const GpuProperties& properties) const;
  /// Returns the products of `key` to the built-in rule. An entry that also covers other counts is kept for those.
  void erase(const PlanKey& key);
  bool operator==(const Plan&) const = default;
};

/// Throws, naming the field, on a file that is not a valid plan.
Plan read_plan(const std::filesystem::path& path);

/// Reads the plan at `path`, or else the one in the user's cache. The result is empty if none is cached. If the file is
/// for another GPU, it calls `warn` and the result is empty too.
Plan load_plan(const GpuProperties& gpu, const std::optional<std::filesystem::path>& path,
               const std::function<void(const std::string& message)>& warn);

}  // namespace welter
#pragma GCC visibility pop
