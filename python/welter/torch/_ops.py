"""The operators `torch.ops.welter.*`: what `torch.compile` sees of a packed matrix. Gradients are `PackedTensor`'s job.

Each takes the packed bytes and `info`, the integers that describe them.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from welter import _core
from welter.torch import _ahead, _exact, _native, _schedules
from welter.torch._native import Info, matrix_info

# A `Library` costs a quarter of what `torch.library.custom_op` does for each call.
_library = torch.library.Library("welter", "DEF")


def _define(schema: str, run: Callable[..., Tensor], infer: Callable[..., Tensor]) -> Callable[..., Tensor]:
    name = _library.define(schema)
    _library.impl(name, run, "CPU")
    _library.impl(name, run, "CUDA")
    torch.library.register_fake(f"welter::{name}", infer, lib=_library)
    return getattr(torch.ops.welter, name).default


def _check_operands(x: Tensor, info: Sequence[int], bias: Tensor | None) -> _core.MatrixInfo:
    matrix = matrix_info(tuple(info))
    if x.dtype != torch.bfloat16:
        raise TypeError(
            f"a packed weight takes torch.bfloat16 input, not {x.dtype}: convert the input or use torch.autocast"
        )
    if x.dim() == 0 or x.shape[-1] != matrix.in_features:
        raise RuntimeError(f"the weight has {matrix.in_features} input features, but the input is {tuple(x.shape)}")
    if bias is not None and (bias.dtype, bias.device, bias.shape) != (x.dtype, x.device, (matrix.out_features,)):
        raise RuntimeError(
            f"the bias must be {matrix.out_features} values of {x.dtype} on {x.device}, "
            f"not {tuple(bias.shape)} of {bias.dtype} on {bias.device}"
        )
    return matrix


def _planned_product(x: Tensor, packed: Tensor, info: Info, bias: Tensor | None, tokens: int, swiglu: bool) -> Tensor:
    running = _ahead.current.running
    if running is not None:
        y = running.multiply(x, packed, info, tokens, functools.partial(_product, x, packed, info, bias, swiglu))
        if y is not None:
            return y
    return _product(x, packed, info, bias, swiglu, _schedules.choose(info, tokens, _native.cuda_index(x.device)), None)


def _product(
    x: Tensor,
    packed: Tensor,
    info: Info,
    bias: Tensor | None,
    swiglu: bool,
    schedule: _core.Schedule,
    scratch: Tensor | None,
) -> Tensor:
    if schedule.pipeline is not _core.Pipeline.full_decode:
        return _native.multiply(x, packed, info, bias, schedule, swiglu, scratch)
    rows, columns = matrix_info(info).out_features, matrix_info(info).in_features
    if scratch is None:
        weight = _native.decode(packed, info, x.device)
    else:
        weight = scratch.view(torch.bfloat16)[: rows * columns].view(rows, columns)
    if not swiglu:
        return F.linear(x.reshape(-1, columns), weight, bias).view(*x.shape[:-1], rows)
    # Every other row is still a matrix to cuBLAS, and two products leave outputs that are quick to combine.
    gate, up = (F.linear(x, weight[row::2], None if bias is None else bias[row::2]) for row in (0, 1))
    return F.silu(gate, inplace=True).mul_(up)


def run_linear(
    x: Tensor, packed: Tensor, words: Sequence[int], bias: Tensor | None, exact: bool, transposed: bool
) -> Tensor:
    """The operator `linear` itself. Calling this saves the dispatcher's time, but hides the call from tracers."""
    info = tuple(words)
    matrix = _check_operands(x, info, bias)
    tokens = x.numel() // matrix.in_features
    if tokens == 0:
        return x.new_empty((*x.shape[:-1], matrix.out_features))
    if not exact:
        return _planned_product(x, packed, info, bias, tokens, False)
    schedule = _exact.checked_schedule(x, info, bias, transposed)
    if schedule is not None:
        return _native.multiply(x, packed, info, bias, schedule)
    weight = _native.decode(packed, info, x.device)
    y = _exact.reference_product(x.reshape(tokens, -1), weight, bias, transposed)
    return y.view(*x.shape[:-1], matrix.out_features)


def _infer_linear(
    x: Tensor, packed: Tensor, words: Sequence[int], bias: Tensor | None, exact: bool, transposed: bool
) -> Tensor:
    return x.new_empty((*x.shape[:-1], _check_operands(x, words, bias).out_features))


def _swiglu(x: Tensor, packed: Tensor, words: Sequence[int], bias: Tensor | None) -> Tensor:
    info = tuple(words)
    matrix = _check_operands(x, info, bias)
    shape = (*x.shape[:-1], matrix.out_features // 2)
    if x.numel() == 0:
        return x.new_empty(shape)
    return _planned_product(x, packed, info, bias, x.numel() // matrix.in_features, True)


def _infer_swiglu(x: Tensor, packed: Tensor, words: Sequence[int], bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], _check_operands(x, words, bias).out_features // 2))


def _check_grouped_operands(x: Tensor, words: Sequence[int], token_ends: Tensor) -> int:
    """Returns the height of one expert."""
    rows, experts = _check_operands(x, words, None).out_features, token_ends.numel()
    if token_ends.dtype != torch.int32 or token_ends.device != x.device or experts == 0 or rows % experts:
        raise RuntimeError(f"token_ends must be one torch.int32 on {x.device} for each expert among {rows} rows")
    return rows // experts


def _grouped_linear(x: Tensor, packed: Tensor, words: Sequence[int], token_ends: Tensor) -> Tensor:
    _check_grouped_operands(x, words, token_ends)
    return _native.multiply_grouped(x, packed, tuple(words), token_ends)


def _infer_grouped_linear(x: Tensor, packed: Tensor, words: Sequence[int], token_ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], _check_grouped_operands(x, words, token_ends))


def _infer_decode(packed: Tensor, words: Sequence[int], device: torch.device) -> Tensor:
    matrix = matrix_info(tuple(words))
    return packed.new_empty((matrix.out_features, matrix.in_features), dtype=torch.bfloat16, device=device)


def _infer_gather_rows(packed: Tensor, words: Sequence[int], rows: Tensor) -> Tensor:
    return rows.new_empty((*rows.shape, matrix_info(tuple(words)).in_features), dtype=torch.bfloat16)


linear = _define(
    "linear(Tensor x, Tensor packed, int[] info, Tensor? bias, bool exact, bool transposed) -> Tensor",
    run_linear,
    _infer_linear,
)
swiglu = _define("swiglu(Tensor x, Tensor packed, int[] info, Tensor? bias) -> Tensor", _swiglu, _infer_swiglu)
grouped_linear = _define(
    "grouped_linear(Tensor x, Tensor packed, int[] info, Tensor token_ends) -> Tensor",
    _grouped_linear,
    _infer_grouped_linear,
)
decode = _define(
    "decode(Tensor packed, int[] info, Device device) -> Tensor",
    lambda packed, words, device: _native.decode(packed, tuple(words), device),
    _infer_decode,
)
gather_rows = _define(
    "gather_rows(Tensor packed, int[] info, Tensor rows) -> Tensor",
    lambda packed, words, rows: _native.gather_rows(packed, tuple(words), rows),
    _infer_gather_rows,
)

# The same on a `PackedTensor`, which unwraps itself: the form that can be called from code that is being compiled.
_library.define("merged_swiglu(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
merged_swiglu = torch.ops.welter.merged_swiglu.default
