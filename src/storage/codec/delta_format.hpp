// The constants and arithmetic of difference chunks that CPU and GPU decoders share. See docs/reference/format.md.
//
// Training moves a weight by about the same amount whether it is large or small, but small floats lie closer together.
// So the number line is cut into cells that are never narrower than a chosen step. A value is then coded as the
// distance from its base's cell to its own, and its place in that cell, which is nearly random.
#pragma once

#include "storage/codec/float_format.hpp"

namespace welter::codec {

inline constexpr std::uint32_t kUnmovedSymbol = 128;
/// Scales and scores count eighths of an octave.
inline constexpr std::uint32_t kOctave = 8;
inline constexpr std::uint32_t kScoredOctaves = 12;
inline constexpr std::uint32_t kScales = 16;

struct Grid {
  std::uint32_t value_bytes = 0;
  std::uint32_t zero_bits = 0;
  std::uint32_t mantissa_bits = 0;  ///< Not counting the low bits that are zero in every value.
  /// From this exponent on, each float is a cell. Below it, cells keep the width that they have there.
  std::uint32_t floor_exponent = 0;
};

/// The arithmetic of a grid on `V`: the unsigned type `T` of a value's width, or a vector of it.
template <class T, class V = T>
class Cells {
 public:
  static constexpr int kBits = 8 * sizeof(T);

  /// A cell's first magnitude without its zero bits, and the mask of the bits that tell its values apart.
  struct Span {
    V first, mask;
  };

  WELTER_HOST_DEVICE explicit Cells(const Grid& grid)
      : zero_bits_(grid.zero_bits),
        mantissa_bits_(grid.mantissa_bits),
        unit_(grid.floor_exponent == 0 ? 0 : 1U << mantissa_bits_),
        floor_(grid.floor_exponent << mantissa_bits_),
        first_cells_end_(grid.floor_exponent > mantissa_bits_ ? floor_ - mantissa_bits_ * unit_ : 0),
        lowest_(grid.floor_exponent > mantissa_bits_ + 8U ? floor_ - (mantissa_bits_ + 8U) * unit_ : 0) {}

  /// Cells are numbered in the order of their values, and negative ones wrap around.
  [[nodiscard]] WELTER_HOST_DEVICE V cell_of(V value) const {
    const V magnitude = magnitude_of(value);
    if (floor_ == 0) return magnitude ^ sign_of(value);
    const V coarse = shifted_down(V(V((magnitude & T(unit_ - 1)) | unit_) >> 1), octaves_below(magnitude));
    return V(magnitude < floor_ ? coarse : V(magnitude - T(floor_ - unit_))) ^ sign_of(value);
  }

  [[nodiscard]] WELTER_HOST_DEVICE Span span_of(V signed_cell) const {
    const V cell = signed_cell ^ sign_of(signed_cell);
    if (floor_ == 0) return {cell, V{}};
    V mantissa = cell;
    V size = all(1);
    V offset = all(floor_ - unit_);
    WELTER_UNROLL
    for (int step = kBits / 2; step > 0; step /= 2) {
      const T limit = T(2U * unit_ >> step);  // Apart, since GCC cannot widen a sanitized shift to a vector.
      const auto is_short = mantissa < limit;
      mantissa = is_short ? V(mantissa << step) : mantissa;
      size = is_short ? V(size << step) : size;
      offset = is_short ? V(offset - T(step * unit_)) : offset;
    }
    // The cell next to zero holds eight more octaves. A still smaller value is stored as an escape.
    const auto is_last = cell == V{};
    return {is_last ? all(lowest_) : V(mantissa + offset), V((is_last ? all(8U * unit_) : size) - 1)};
  }

  /// The span of a value's cell, computed straight from the value, which takes fewer instructions.
  [[nodiscard]] WELTER_HOST_DEVICE Span span_around(V value) const {
    const V magnitude = magnitude_of(value);
    if (floor_ == 0) return {magnitude, V{}};
    const V octaves = octaves_below(magnitude);
    const V mask = magnitude < floor_ ? shifted_down(all(unit_ - 1), V(T(mantissa_bits_ - 1) - octaves)) : V{};
    const auto is_last = magnitude < first_cells_end_;
    return {is_last ? all(lowest_) : V(magnitude & V(~mask)), is_last ? all(8U * unit_ - 1) : mask};
  }

  [[nodiscard]] WELTER_HOST_DEVICE V magnitude_of(V value) const { return V(value & kMagnitude) >> zero_bits_; }
  [[nodiscard]] WELTER_HOST_DEVICE V value_of(V signed_cell, V magnitude) const {
    return V(signed_cell & T(~kMagnitude)) | V(magnitude << zero_bits_);
  }

  /// What a base adds to its value's score. Where cells are wider than the step, the same move crosses fewer of them.
  [[nodiscard]] WELTER_HOST_DEVICE V score_of(V base) const {
    const V magnitude = magnitude_of(base);
    const V octaves = V((magnitude < floor_ ? all(floor_) : magnitude) - floor_) >> mantissa_bits_;
    return V(T{kScoredOctaves} - (octaves < T{kScoredOctaves} ? octaves : all(kScoredOctaves))) * T{kOctave};
  }

  WELTER_HOST_DEVICE static V all(std::uint32_t number) { return V{} + T(number); }

 private:
  static constexpr T kMagnitude = T(~T{0}) >> 1;

  WELTER_HOST_DEVICE static V sign_of(V value) { return V{} - V(value >> (kBits - 1)); }

  /// The whole octaves between the floor and a magnitude under it.
  [[nodiscard]] WELTER_HOST_DEVICE V octaves_below(V magnitude) const {
    return V(T(floor_ - 1) - magnitude) >> mantissa_bits_;
  }

  WELTER_HOST_DEVICE static V shifted_down(V number, V bits) {
    bits = bits < T{kBits - 1} ? bits : all(kBits - 1);
    // Before AVX-512, the lanes of a vector cannot each shift by their own count.
    if constexpr (sizeof(V) == sizeof(T) || (sizeof(V) == 64 && sizeof(T) > 1)) {
      return number >> bits;
    } else {
      WELTER_UNROLL
      for (int step = kBits / 2; step > 0; step /= 2) number = V(bits & T(step)) != 0 ? V(number >> step) : number;
      return number;
    }
  }

  T zero_bits_, mantissa_bits_, unit_, floor_, first_cells_end_, lowest_;
};

/// Entry `index` of a list of scales, which has two to a byte.
WELTER_HOST_DEVICE std::uint32_t scale_at(const std::uint8_t* scales, std::uint32_t index) {
  return scales[index / 2] >> index % 2 * 4 & (kScales - 1);
}

/// A difference chunk's checked header: every part that it names lies inside the chunk. Offsets are from its start.
struct DeltaChunkMap {
  Grid grid;
  std::uint32_t coded_values = 0;  ///< A multiple of kLanes. What follows them is stored as it is.
  std::uint32_t row_values = 0;
  std::uint32_t first_column = 0;
  std::uint32_t row_scales_offset = 0;  ///< Both offsets are 0 if the chunk has no such scales.
  std::uint32_t column_scales_offset = 0;
  std::uint8_t lowest_scores[kMaxClasses] = {};  // NOLINT(modernize-avoid-c-arrays): copied to the GPU.
  Classes classes;
  PlaneMap stream;
  std::uint32_t rest_offset = 0;
  std::uint32_t rest_bytes = 0;
  std::uint32_t places_offset = 0;
  std::uint32_t places_bytes = 0;
};

}  // namespace welter::codec
