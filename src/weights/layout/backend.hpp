// The operations on a whole matrix that the CPU and the GPU each implement. The caller has checked their arguments.
#pragma once

#include <span>

#include "weights/layout/sections.hpp"
#include "weights/layout/strip_encoder.hpp"

namespace welter::layout {

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // The steps of encoding, in the order in which they run.
  virtual void choose_palettes(const EncodeArrays& arrays, const Queue& queue) const = 0;
  /// Adds to `symbol_counts`, which is on the queue's device.
  virtual void count_symbols(const EncodeArrays& arrays, std::uint64_t* symbol_counts, const Queue& queue) const = 0;
  virtual void measure_strips(const EncodeArrays& arrays, const Queue& queue) const = 0;
  virtual void write_strips(const EncodeArrays& arrays, const Queue& queue) const = 0;
  virtual void zero(std::span<std::byte> bytes, const Queue& queue) const = 0;

  // Decoding.
  virtual void decode(const Sections& matrix, Bf16* weights, const Queue& queue, int multiprocessors) const = 0;
  /// Writes the code plane that a `huffman` matrix would have in `target`.
  virtual void transcode(const Sections& matrix, Layout target, std::byte* codes, const Queue& queue,
                         int multiprocessors) const = 0;
  virtual void gather_rows(const Sections& matrix, std::span<const std::int64_t> rows, Bf16* out,
                           const Queue& queue) const = 0;
};

}  // namespace welter::layout
