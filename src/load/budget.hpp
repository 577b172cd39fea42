// Fitting a model's matrices into a given amount of memory. docs/reference/tuning.md explains the choice.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "welter/matrix.hpp"

#pragma GCC visibility push(default)
namespace welter {

/// Parses "11GiB", "1.5 GB" or "4096". On anything else it throws, and lists the units.
std::int64_t parse_bytes(std::string_view text);

/// What one matrix would take in each layout, as `measure` tells.
struct MatrixSizes {
  std::int64_t palette_bytes = 0;
  std::int64_t huffman_bytes = 0;
  bool is_multiplied = true;  ///< This is false for an embedding that is only looked up.
  bool is_routed = false;     ///< It is a stack of experts, of which a product reads only some.
  bool is_streamed = false;   ///< It is settled that this one stays in host memory.
};

/// What becomes of a matrix that is not `worth_packing`.
enum class Unpacked {
  dense,  ///< It takes the `dense` layout, as in a `Linear`.
  plain   ///< The engine keeps its own BF16 tensor.
};

/// The bytes that `weights` would keep resident if `layout` were asked for.
std::int64_t resident_bytes(const DenseView& weights, Layout layout, Unpacked unpacked, const Queue& queue);

/// What a budget sets aside for decoding ahead, if the largest matrix has this many weights.
std::int64_t slot_reserve_bytes(std::int64_t weights);

/// Chooses a layout for each matrix, given in the order of their use. Just enough of them, spread evenly, get `huffman`
/// that they and `other_bytes` fit the budget, and the rest get `palette`. If they cannot fit, it throws and names the
/// smallest budget that would do.
std::vector<Layout> choose_layouts(std::span<const MatrixSizes> matrices, std::int64_t other_bytes,
                                   std::int64_t budget_bytes);

/// The size of the ring into which a `Streamer` should copy the streamed ones of these matrices.
std::int64_t copying_ring_bytes(std::span<const MatrixSizes> matrices);

/// What the host could give to streamed weights now: its available memory, within any limit of this container, less
/// 2 GiB for the rest of the process.
std::int64_t host_room_bytes();

struct Offloading {
  std::vector<bool> is_streamed;
  std::int64_t ring_bytes = 0;  ///< It is 0 if nothing is copied.
};

/// Chooses the matrices that stay in host memory, so that the others in their smaller layout, the ring and
/// `other_bytes` fit the budget. Those that cost the bus least go first: embeddings, and then experts. The rest are
/// spread evenly over the order of use, so that resident ones run while they travel. Throws if `other_bytes` cannot
/// fit.
Offloading choose_streamed(std::span<const MatrixSizes> matrices, std::int64_t other_bytes, std::int64_t budget_bytes);

}  // namespace welter
#pragma GCC visibility pop
