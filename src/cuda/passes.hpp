// The kernels that are not products, for the host to launch. Each comment lists the kernel's parameters.
#pragma once

#include "layout/backend.hpp"

namespace welter::cuda {

/// Encoding kernels give a warp to each row or strip.
inline constexpr int kEncodeThreads = 256;
const void* choose_palettes_kernel();              // EncodeJob
const void* count_symbols_kernel();                // EncodeJob, std::uint64_t*; any number of blocks
const void* measure_strips_kernel(Layout layout);  // EncodeJob
const void* write_strips_kernel(Layout layout);    // EncodeJob

/// A decoding block fills an SM, so that the number of blocks, which is free, is the number of SMs used.
inline constexpr int kDecodeThreads = 1024;
const void* decode_kernel(Layout layout);     // Sections, Bf16*
const void* transcode_kernel(Layout target);  // Sections, std::byte*

/// These give a thread to each small piece of their output, and take any number of blocks.
inline constexpr int kElementThreads = 256;
const void* gather_rows_kernel(Layout layout);  // Sections, const std::int64_t* rows, std::int64_t count, Bf16*
const void* copy_rows_kernel();                 // RowMap
const void* swiglu_kernel();                    // RowMap

/// Rows of one array that become rows of another.
struct RowMap {
  const Bf16* from = nullptr;
  std::int64_t from_stride = 0;
  Bf16* to = nullptr;
  std::int64_t to_stride = 0;
  std::int64_t rows = 0;
  std::int64_t to_columns = 0;
};

}  // namespace welter::cuda
