// Matrices in a resident layout, and how to encode them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "welter/bf16.hpp"
#include "welter/device.hpp"

#pragma GCC visibility push(default)
namespace welter {

/// How a matrix lies in memory. A layout is built at load and never stored; docs/internals/layouts.md draws each one.
enum class Layout : std::int32_t { dense, palette, huffman, block };

std::span<const Layout> all_layouts();
std::string_view layout_name(Layout layout);
/// Throws, listing the valid names, on any other.
Layout parse_layout(std::string_view name);

/// What the host must know of a packed matrix to launch work on it. It is plain data, and cheap to copy.
struct MatrixInfo {
  Layout layout = Layout::dense;
  std::int32_t max_tile_bytes = 0;  ///< What a kernel must reserve to hold any one tile.
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  std::int64_t packed_bytes = 0;    ///< The whole size, including metadata and padding.
  std::int64_t table_bytes = 0;     ///< The part of packed_bytes that is the Huffman table.
  std::int64_t patches = 0;         ///< The weights that the layout's code cannot express, and keeps apart.
  std::int64_t verbatim_tiles = 0;  ///< The tiles with rows that would not shrink, and are kept as they are.

  [[nodiscard]] double bits_per_weight() const {
    return 8.0 * static_cast<double>(packed_bytes) / static_cast<double>(out_features * in_features);
  }
  bool operator==(const MatrixInfo&) const = default;
};

/// A packed matrix in memory that someone else owns: `info.packed_bytes` at `data`, aligned to 16 bytes (128 is
/// faster). The bytes hold no pointers and mean the same everywhere, so a plain copy moves them between devices.
struct PackedView {
  MatrixInfo info;
  const std::byte* data = nullptr;
};

/// A contiguous row-major matrix, as in y = x Wᵀ.
struct DenseView {
  const Bf16* data = nullptr;
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
};

/// Returns that many bytes on the queue's device. The caller of `encode` keeps owning them.
using Allocator = std::function<std::byte*(std::size_t bytes)>;

/// Describes what `encode` would produce, without building it.
MatrixInfo measure(const DenseView& weights, Layout layout, const Queue& queue);

/// Whether a matrix is at least 3% smaller than its BF16 values. Layouts pad to whole tiles, so a thin one is not.
bool worth_packing(const MatrixInfo& info);

enum class LayoutPolicy {
  forced,            ///< Use the layout whatever it costs.
  dense_unless_gain  ///< Use `dense` for a matrix that is not `worth_packing`.
};

inline constexpr std::int32_t kMaxFeatures = 1 << 24;

/// Packs `weights`, each of whose sides is from 1 to `kMaxFeatures`. Calls `allocate` once, for the result. Waits for
/// the queue.
PackedView encode(const DenseView& weights, Layout layout, LayoutPolicy policy, const Allocator& allocate,
                  const Queue& queue);

/// A packed matrix that owns its memory.
class PackedMatrix {
 public:
  PackedMatrix(const DenseView& weights, Layout layout, LayoutPolicy policy, const Queue& queue);

  [[nodiscard]] const MatrixInfo& info() const { return info_; }
  [[nodiscard]] PackedView view() const { return {info_, memory_.data()}; }

 private:
  Buffer memory_;
  MatrixInfo info_;
};

}  // namespace welter
#pragma GCC visibility pop
