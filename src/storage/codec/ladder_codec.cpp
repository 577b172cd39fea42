#include "storage/codec/ladder_codec.hpp"

#include <algorithm>
#include <array>
#include <bitset>
#include <utility>

#include "storage/codec/float_codec.hpp"

namespace welter::codec {
namespace {

constexpr std::size_t kRungs = 8;
constexpr std::uint32_t kMantissas = 128;
constexpr std::uint32_t kSign = 0x8000;
/// A rung's number is shifted into the bits that the float codec takes as a value's head.
constexpr int kRungShift = 4;
constexpr std::uint32_t kUsualBlockSide = 128;

/// The highest magnitude with each mantissa, from the top down.
using Ladder = std::array<std::uint16_t, kRungs>;

/// How a chunk's values lie in a matrix that is cut into blocks.
struct Blocks {
  std::uint32_t row_values, block_rows, block_columns, first_row, first_column;

  [[nodiscard]] std::uint64_t across() const { return ceil_div<std::uint64_t>(row_values, block_columns); }
  [[nodiscard]] std::uint64_t count(std::uint64_t values) const {
    return ceil_div<std::uint64_t>(first_row + ceil_div<std::uint64_t>(first_column + values, row_values), block_rows) *
           across();
  }

  /// Calls `visit` with the block, the first value and the end of each run of values in one row of one block.
  template <class Visit>
  void for_each_run(std::uint64_t values, Visit visit) const {
    for (std::uint64_t first = 0; first < values;) {
      const std::uint64_t row = first_row + (first_column + first) / row_values;
      const std::uint64_t column = (first_column + first) % row_values;
      const std::uint64_t end =
          first + std::min({block_columns - column % block_columns, row_values - column, values - first});
      visit(row / block_rows * across() + column / block_columns, first, end);
      first = end;
    }
  }
};

std::uint32_t value_at(Bytes values, std::size_t index) { return integer_at<std::uint16_t>(&values[2 * index]); }
void put_value(MutableBytes values, std::size_t index, std::uint16_t value) {
  std::memcpy(&values[2 * index], &value, 2);
}

/// Collects the mantissas that occur in a block.
struct Survey {
  std::array<std::uint8_t, kMantissas> rungs = {};  ///< By mantissa: whether it occurs, and after `settle` its rung.
  std::uint32_t top = 0;

  /// Builds the block's ladder. Returns false if the block has more mantissas than a ladder has rungs.
  bool settle(Ladder& ladder) {
    if (std::cmp_greater(kMantissas - std::ranges::count(rungs, 0), kRungs)) return false;
    ladder = {};
    for (std::uint32_t down = 0, rung = 0; down < kMantissas; ++down) {
      std::uint8_t& slot = rungs[(top - down) % kMantissas];
      if (slot != 0) ladder[slot = rung++] = top - down;
    }
    return true;
  }
};

bool encode_in(const Blocks& blocks, const Kernels& kernels, Bytes original, std::vector<std::byte>& chunk) {
  const std::size_t values = original.size() / 2;
  if (blocks.count(values) * sizeof(Ladder) > original.size() / 8) return false;
  std::vector<Survey> surveys(blocks.count(values));
  blocks.for_each_run(values, [&](std::size_t block, std::size_t first, std::size_t end) {
    Survey& survey = surveys[block];
    std::uint32_t top = survey.top;
    for (std::size_t index = first; index < end; ++index) {
      const std::uint32_t magnitude = value_at(original, index) % kSign;
      if (magnitude != 0) survey.rungs[magnitude % kMantissas] = 1;
      top = std::max(top, magnitude);
    }
    survey.top = top;
  });
  std::vector<Ladder> ladders(surveys.size());
  for (std::size_t block = 0; block < surveys.size(); ++block) {
    if (!surveys[block].settle(ladders[block])) return false;
  }

  thread_local std::array<std::vector<std::byte>, 2> buffers;
  const MutableBytes numbers = scratch_of(buffers[0], original.size());
  blocks.for_each_run(values, [&](std::size_t block, std::size_t first, std::size_t end) {
    const Survey& survey = surveys[block];
    for (std::size_t index = first; index < end; ++index) {
      const std::uint32_t value = value_at(original, index);
      const std::uint32_t magnitude = value % kSign;
      const std::uint32_t rung = (survey.top - magnitude) / kMantissas * kRungs + survey.rungs[magnitude % kMantissas];
      put_value(numbers, index, (value & kSign) | (magnitude == 0 ? 0 : (rung + 1) << kRungShift));
    }
  });
  // The last rung of the longest ladder has no number.
  if (std::ranges::any_of(surveys, [](const Survey& survey) { return survey.top >= kSign - kMantissas; })) return false;
  encode_floats(kernels, numbers, 2, buffers[1]);
  chunk.clear();
  ByteWriter out(chunk);
  for (const auto field :
       {blocks.row_values, blocks.block_rows, blocks.block_columns, blocks.first_row, blocks.first_column}) {
    out.write<std::uint32_t>(field);
  }
  out.append(std::as_bytes(std::span(ladders)));
  out.append(buffers[1]);
  return true;
}

}  // namespace

bool may_fit_ladders(Bytes original, const Contents& contents) {
  constexpr std::uint64_t kLongestRow = 1U << 24;
  const std::uint64_t values = original.size() / 2;
  if (contents.float_bytes != 2 || contents.exponent_bits != 8 || contents.row_values < kUsualBlockSide ||
      contents.row_values > kLongestRow || values < kUsualBlockSide * kUsualBlockSide) {
    return false;
  }
  const std::uint64_t column = (contents.first_value + values / 2) % contents.row_values;
  const std::uint64_t first = values / 2 - column % kUsualBlockSide;
  std::bitset<kMantissas> mantissas;
  const std::uint64_t count =
      std::min<std::uint64_t>(kUsualBlockSide, contents.row_values - column + column % kUsualBlockSide);
  for (std::uint64_t index = first; index < first + count; ++index) {
    if (value_at(original, index) % kSign != 0) mantissas.set(value_at(original, index) % kMantissas);
  }
  return mantissas.count() <= kRungs;
}

bool encode_ladders(const Kernels& kernels, Bytes original, const Contents& contents, std::vector<std::byte>& chunk) {
  const auto row_values = static_cast<std::uint32_t>(contents.row_values);
  // Square blocks also fit a matrix with a single scale. The other shapes fit a scale for each row, or part of a row.
  const std::array<std::array<std::uint32_t, 2>, 3> shapes = {
      {{kUsualBlockSide, kUsualBlockSide}, {1, row_values}, {1, kUsualBlockSide}}};
  return std::ranges::any_of(shapes, [&](const auto& shape) {
    return encode_in(
        {row_values, shape[0], shape[1], static_cast<std::uint32_t>(contents.first_value / row_values % shape[0]),
         static_cast<std::uint32_t>(contents.first_value % row_values)},
        kernels, original, chunk);
  });
}

void decode_ladders(const Kernels& kernels, Bytes chunk, MutableBytes original) {
  ByteReader in(chunk);
  const auto field = [&] { return in.read<std::uint32_t>(); };
  const Blocks blocks = {field(), field(), field(), field(), field()};
  expect(blocks.first_row < blocks.block_rows && blocks.first_column < blocks.row_values && blocks.block_columns > 0 &&
             original.size() % 2 == 0,
         "a chunk's blocks are out of range");
  const std::size_t values = original.size() / 2;
  const Bytes ladders = in.take(blocks.count(values) * sizeof(Ladder));
  decode_floats(kernels, in.take(in.remaining()), original);
  blocks.for_each_run(values, [&](std::size_t block, std::size_t first, std::size_t end) {
    const Bytes ladder = ladders.subspan(block * sizeof(Ladder), sizeof(Ladder));
    for (std::size_t index = first; index < end; ++index) {
      const std::uint32_t number = value_at(original, index);
      const std::uint32_t rung = (number % kSign >> kRungShift) - 1;
      const std::uint32_t magnitude = value_at(ladder, rung % kRungs) - rung / kRungs * kMantissas;
      put_value(original, index, (number & kSign) | (number % kSign == 0 ? 0 : magnitude));
    }
  });
}

}  // namespace welter::codec
