"""Calls into the native library with tensors: on their own device, on the current stream, in PyTorch's memory."""

import functools

import torch
from torch import Tensor

from welter import _core

# A `_core.MatrixInfo` as plain integers, which can be hashed, compared and passed through an operator.
Info = tuple[int, ...]

LAYOUTS = ("palette", "huffman", "block", "dense")


@functools.lru_cache(maxsize=1 << 14)
def matrix_info(info: Info) -> _core.MatrixInfo:
    return _core.MatrixInfo(info)


def cuda_index(device: torch.device) -> int:
    """The device as the native library numbers it: -1 for the CPU."""
    index = _index_of(device)
    return torch.cuda.current_device() if index is None else index


@functools.cache  # Reading a device's type builds a string, which costs a product more than this look-up.
def _index_of(device: torch.device) -> int | None:
    if device.type not in ("cpu", "cuda"):
        raise _core.Error(f"Welter runs on the CPU and on CUDA devices, not on {device}")
    return -1 if device.type == "cpu" else device.index


def queue_on(device: torch.device) -> _core.Queue:
    index = cuda_index(device)
    stream = torch._C._cuda_getCurrentRawStream(index) if index >= 0 else 0
    return _core.Queue(index, stream, torch.get_num_threads())


def view_from(device: torch.device, packed: Tensor, info: Info) -> _core.PackedView:
    """The matrix, once it is certain that `device` can read all of it."""
    matrix = matrix_info(info)
    if packed.numel() != matrix.packed_bytes:
        raise ValueError(f"the packed matrix has {packed.numel()} bytes where it should have {matrix.packed_bytes}")
    if packed.device != device and not (device.type == "cuda" and packed.is_cpu and packed.is_pinned()):
        raise RuntimeError(f"the packed weight is on {packed.device} but the input is on {device}")
    return _core.PackedView(matrix, packed.data_ptr())


def encode(weight: Tensor, layout: str) -> tuple[Tensor, Info]:
    """Packs a BF16 matrix where it lies."""
    weight = weight.contiguous()
    allocations: list[Tensor] = []

    def allocate(size_bytes: int) -> int:
        allocations.append(torch.empty(size_bytes, dtype=torch.uint8, device=weight.device))
        return allocations[-1].data_ptr()

    out_features, in_features = weight.shape
    matrix = _core.encode(weight.data_ptr(), out_features, in_features, layout, allocate, queue_on(weight.device))
    return allocations[-1], tuple(matrix.words)


def measure(weight: Tensor, layout: str) -> int:
    """The bytes that `encode` would give."""
    if weight.numel() == 0:
        return 0
    weight = weight.contiguous()
    out_features, in_features = weight.shape
    return _core.measure(weight.data_ptr(), out_features, in_features, layout, queue_on(weight.device)).packed_bytes


def decode(packed: Tensor, info: Info, device: torch.device) -> Tensor:
    matrix = matrix_info(info)
    weight = torch.empty(matrix.out_features, matrix.in_features, dtype=torch.bfloat16, device=device)
    _core.decode(view_from(weight.device, packed, info), weight.data_ptr(), queue_on(device))
    return weight


def gather_rows(packed: Tensor, info: Info, rows: Tensor) -> Tensor:
    if rows.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"row indices must be torch.int32 or torch.int64, not {rows.dtype}")
    rows = rows.to(torch.int64).contiguous()
    view = view_from(rows.device, packed, info)
    out = rows.new_empty((*rows.shape, matrix_info(info).in_features), dtype=torch.bfloat16)
    if rows.numel():
        _core.gather_rows(view, rows.data_ptr(), rows.numel(), out.data_ptr(), queue_on(rows.device))
    return out


def multiply(
    x: Tensor,
    packed: Tensor,
    info: Info,
    bias: Tensor | None,
    schedule: _core.Schedule,
    swiglu: bool = False,
    scratch: Tensor | None = None,
) -> Tensor:
    """x Wᵀ + bias for a non-empty `x`, by any pipeline but `full-decode`, which would load a second cuBLAS.

    `scratch`, if given, already holds the result of the pipeline's first step.
    """
    matrix, device = matrix_info(info), x.device
    queue, view = queue_on(device), view_from(device, packed, info)
    y = x.new_empty((*x.shape[:-1], matrix.out_features // 2 if swiglu else matrix.out_features))
    x, tokens, token_stride = _as_aligned_tokens(x, matrix.in_features)
    bias = None if bias is None else bias.contiguous()
    product = _core.Product(
        x.data_ptr(), y.data_ptr(), tokens, 0 if bias is None else bias.data_ptr(), token_stride, swiglu
    )
    workspace_bytes = _core.workspace_bytes(matrix, product, schedule, queue)
    if scratch is not None:
        workspace_bytes -= _core.scratch_bytes(matrix, schedule.pipeline)
    # Only a GPU needs one, and there PyTorch aligns to 512 bytes.
    workspace = x.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    address = 0 if workspace is None else workspace.data_ptr()
    if scratch is None:
        _core.multiply(view, product, schedule, address, workspace_bytes, queue)
    else:
        _core.multiply_prepared(
            view, scratch.data_ptr(), scratch.numel(), product, schedule, address, workspace_bytes, queue
        )
    return y


def multiply_grouped(x: Tensor, packed: Tensor, info: Info, token_ends: Tensor) -> Tensor:
    matrix, view, token_ends = matrix_info(info), view_from(x.device, packed, info), token_ends.contiguous()
    y = x.new_empty(x.shape[0], matrix.out_features // token_ends.numel())
    if y.numel():
        x, tokens, token_stride = _as_aligned_tokens(x, matrix.in_features)
        product = _core.Product(x.data_ptr(), y.data_ptr(), tokens, 0, token_stride, False)
        _core.multiply_grouped(view, token_ends.data_ptr(), token_ends.numel(), product, queue_on(x.device))
    return y


def _as_aligned_tokens(x: Tensor, width: int) -> tuple[Tensor, int, int]:
    """`x`, or a copy whose tokens are contiguous and start on 16-byte boundaries; their count; and their stride."""
    tokens = x.numel() // width
    if x.is_contiguous():
        token_stride, feature_stride = width, 1
    else:
        x = x.reshape(tokens, width)
        token_stride, feature_stride = x.stride()
    if feature_stride == 1 and token_stride >= width and token_stride % 8 == 0 and x.data_ptr() % 16 == 0:
        return x, tokens, token_stride
    token_stride = -(-width // 8) * 8
    return x.new_empty(tokens, token_stride)[:, :width].copy_(x.reshape(tokens, width)), tokens, token_stride
