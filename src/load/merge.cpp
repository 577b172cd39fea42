#include "load/merge.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.hpp"
#include "weights/cuda/backend.hpp"
#include "welter/linear.hpp"

namespace welter {
namespace {

void copy_rows(const cuda::RowMap& map, const Queue& queue) {
  if (!queue.device.is_cuda()) {
    for (std::int64_t row = 0; row < map.rows; ++row) {
      std::copy_n(map.from + row * map.from_stride, map.to_columns, map.to + row * map.to_stride);
    }
  } else if constexpr (cuda::kBuilt) {
    cuda::copy_rows(map, queue);
    synchronize(queue);
  }
}

void check_mergeable(const TensorEntry& tensor, const TensorEntry& first, bool interleaved) {
  const auto& [dtype, shape] = tensor.type;
  if (dtype != "BF16" || shape.size() < 2 || tensor.type.bytes() == 0) {
    throw Error(fmt::format("{} is {} of shape {}, and a matrix must be BF16, of two or more dimensions, and not empty",
                            in_quotes(tensor.name), dtype, shape));
  }
  if (interleaved ? shape != first.type.shape : shape.back() != first.type.shape.back()) {
    throw Error(fmt::format("{} of shape {} cannot be merged with {} of shape {}", in_quotes(tensor.name), shape,
                            in_quotes(first.name), first.type.shape));
  }
}

std::vector<PartRows> place_tensors(const TensorReader& reader, std::span<const std::size_t> parts, bool interleaved) {
  if (parts.empty()) throw Error("a matrix needs at least one tensor");
  std::vector<std::int64_t> heights;
  for (const std::size_t part : parts) {
    const TensorEntry& tensor = reader.tensors().at(part);
    check_mergeable(tensor, reader.tensors()[parts.front()], interleaved);
    heights.push_back(static_cast<std::int64_t>(tensor.type.bytes() / sizeof(Bf16) / tensor.type.shape.back()));
  }
  return place_parts(heights, interleaved);
}

}  // namespace

const std::vector<MergeGroup>& merge_groups() {
  static const std::vector<MergeGroup> groups = {
      {{"q_proj", "k_proj", "v_proj"}}, {{"to_q", "to_k", "to_v"}}, {{"gate_proj", "up_proj"}, true}};
  return groups;
}

std::vector<PartRows> place_parts(std::span<const std::int64_t> heights, bool interleaved) {
  std::vector<PartRows> parts;
  std::int64_t first = 0;
  for (const std::int64_t height : heights) {
    if (interleaved && height != heights.front()) {
      throw Error(fmt::format("parts of {} rows cannot be interleaved", heights));
    }
    parts.push_back({first, height, interleaved ? std::ssize(heights) : 1});
    first += interleaved ? 1 : height;
  }
  return parts;
}

DenseMatrix read_merged(const TensorReader& reader, std::span<const std::size_t> parts, bool interleaved,
                        const Queue& queue) {
  const std::vector<PartRows> places = place_tensors(reader, parts, interleaved);
  const auto width = static_cast<std::int64_t>(reader.tensors()[parts.front()].type.shape.back());
  const std::size_t row_bytes = width * sizeof(Bf16);
  std::int64_t rows = 0;
  for (const PartRows& place : places) rows += place.count;
  Buffer memory = Buffer::scratch(rows * row_bytes, queue);
  const Buffer apart = interleaved ? Buffer::scratch(places.front().count * row_bytes, queue) : Buffer();
  Bf16* const values = memory.as<Bf16>();
  for (std::size_t index = 0; index < parts.size(); ++index) {
    const auto [first, count, step] = places[index];
    reader.read(parts[index], interleaved ? apart.span() : memory.span().subspan(first * row_bytes, count * row_bytes),
                queue);
    if (interleaved) copy_rows({apart.as<Bf16>(), width, values + first * width, step * width, count, width}, queue);
  }
  return {std::move(memory), {values, rows, width}};
}

Linear::Linear(const TensorReader& reader, std::span<const std::size_t> tensors, Layout layout, const Queue& queue,
               const LinearOptions& options)
    : Linear(read_merged(reader, tensors, is_gated(options.epilogue), queue).view, layout, queue, options) {}

}  // namespace welter
