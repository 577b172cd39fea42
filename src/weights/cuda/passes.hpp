// The kernels that encode, decode and copy matrices, for the host to launch.
#pragma once

#include "base/cuda/kernel_pointer.hpp"
#include "weights/layout/backend.hpp"
#include "welter/product.hpp"

namespace welter::cuda {

/// Rows of one array that become rows of another.
struct RowMap {
  const Bf16* from = nullptr;
  std::int64_t from_stride = 0;
  Bf16* to = nullptr;
  std::int64_t to_stride = 0;
  std::int64_t rows = 0;
  std::int64_t to_columns = 0;
};

using EncodeKernel = KernelPointer<layout::EncodeArrays>;
using CountKernel = KernelPointer<layout::EncodeArrays, std::uint64_t* /*symbol_counts*/>;
using DecodeKernel = KernelPointer<layout::Sections, Bf16* /*weights*/>;
using TranscodeKernel = KernelPointer<layout::Sections, std::byte* /*codes*/>;
using GatherKernel = KernelPointer<layout::Sections, const std::int64_t* /*rows*/, std::int64_t /*count*/, Bf16*>;

/// Encoding kernels give a warp to each row or strip.
inline constexpr int kEncodeThreads = 256;
EncodeKernel choose_palettes_kernel();
CountKernel count_symbols_kernel();  ///< This one takes any number of blocks.
EncodeKernel measure_strips_kernel(Layout layout);
EncodeKernel write_strips_kernel(Layout layout);

/// A decoding block fills an SM. The grid may have any size, which is then the number of SMs used.
inline constexpr int kDecodeThreads = 1024;
DecodeKernel decode_kernel(Layout layout);
TranscodeKernel transcode_kernel(Layout target);

/// These give a thread to each small piece of their output, and take any number of blocks.
inline constexpr int kElementThreads = 256;
GatherKernel gather_rows_kernel(Layout layout);
KernelPointer<RowMap> copy_rows_kernel();
KernelPointer<RowMap> swiglu_kernel();

/// For `swiglu_eager` and `swiglu_compiled`. The grid's x covers a row, with one output or a wide piece to a thread.
/// Its y may have any size.
inline constexpr int kWideSwigluOutputs = 4;
KernelPointer<RowMap, Epilogue> following_swiglu_kernel(bool wide);

}  // namespace welter::cuda
