// What the CPU's kernels share. They are written once, for any width of vector.
//
// A source file defines WELTER_SIMD as the attribute that enables its instructions, and gives the kernels a struct,
// `Simd`, that wraps them. Compiler flags would not do: they would also reach shared inline functions, and the linker
// may keep that copy for a processor that cannot run it. Every shuffle of `Simd` stays within 16 bytes, which is one
// thread's share of a run.
#pragma once

#include <cstddef>
#include <cstring>

namespace welter::cpu {

// Static, so that each instruction set has its own copy.

template <class Vector>
WELTER_SIMD static Vector load_vector(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
WELTER_SIMD static void store_vector(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

/// A tile is read in several interleaved streams, which the hardware's prefetcher does not follow. Fetching into the
/// second-level cache keeps more lines in flight than into the first. Outside the matrix it does nothing.
inline void prefetch(const std::byte* plane, std::ptrdiff_t offset) { __builtin_prefetch(plane + offset, 0, 2); }

}  // namespace welter::cpu
