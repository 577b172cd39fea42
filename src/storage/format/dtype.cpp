#include "storage/format/dtype.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "storage/format/limits.hpp"
#include "welter/bundle.hpp"

namespace welter {
namespace storage {

const Dtype& dtype_named(std::string_view name) {
  static constexpr auto kDtypes = std::to_array<Dtype>({
      {"BF16", 16, 2, 8},
      {"F16", 16, 2, 5},
      {"F32", 32, 4, 8},
      {"C64", 64, 4, 8},
      {"F64", 64},
      {"F8_E4M3", 8, 1, 4},
      {"F8_E5M2", 8, 1, 5},
      {"F8_E4M3FNUZ", 8, 1, 4},
      {"F8_E5M2FNUZ", 8, 1, 5},
      {"F8_E8M0", 8},
      {"F6_E2M3", 6},
      {"F6_E3M2", 6},
      {"F4", 4},
      {"BOOL", 8},
      {"U8", 8},
      {"U16", 16},
      {"U32", 32},
      {"U64", 64},
      {"I8", 8},
      {"I16", 16},
      {"I32", 32},
      {"I64", 64},
  });
  const auto* found = std::ranges::find(kDtypes, name, &Dtype::name);
  if (found == kDtypes.end()) throw Error("the dtype " + in_quotes(name) + " is unknown");
  return *found;
}

}  // namespace storage

std::uint64_t TensorType::bytes() const {
  std::uint64_t bits = storage::dtype_named(dtype).bits;
  if (shape.size() > storage::kMaxRank) throw Error(fmt::format("a tensor has over {} dimensions", storage::kMaxRank));
  if (std::ranges::count(shape, 0) > 0) return 0;
  for (const std::uint64_t side : shape) {
    if (__builtin_mul_overflow(bits, side, &bits) || bits / 8 > storage::kMaxFileBytes) {
      throw Error("a tensor is larger than the limit of 1 TiB");
    }
  }
  if (bits % 8 != 0) throw Error("a tensor does not fill whole bytes");
  return bits / 8;
}

}  // namespace welter
