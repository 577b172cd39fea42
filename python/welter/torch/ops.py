"""The operators `torch.ops.welter.*`: what `torch.compile` sees of a packed matrix. Gradients are `PackedTensor`'s job.

A matrix's size and layout depend on its values, and a graph that held them would serve no other layer. So each operator
takes a handle: the first of the packed bytes, as a tensor of one element, on whose storage the `Matrix` hangs.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from welter import _core
from welter.torch.matrix import Matrix

# A `Library` costs a quarter of what `torch.library.custom_op` does for each call.
_library = torch.library.Library("welter", "DEF")


def handle_of(packed: Tensor, matrix: Any) -> Tensor:
    """The handle, and any alias of it, keeps both the bytes and the matrix alive."""
    packed.untyped_storage().matrix = matrix  # type: ignore[attr-defined]
    return packed[:1].detach()


def matrix_of(handle: Tensor) -> Matrix:
    try:
        return handle.untyped_storage().matrix  # type: ignore[attr-defined]
    except AttributeError:
        raise _core.Error("a graph was given a copy of a packed weight's handle: compile the model again") from None


Result = TypeVar("Result")


def define(schema: str, run: Callable[..., Result], infer: Callable[..., Result]) -> Callable[..., Result]:
    name = _library.define(schema)
    _library.impl(name, run, "CPU")
    _library.impl(name, run, "CUDA")
    torch.library.register_fake(f"welter::{name}", infer, lib=_library)
    return getattr(torch.ops.welter, name).default


def _infer_product(x: Tensor, handle: Tensor, operand: Tensor | None, out_features: int, swiglu: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


def _infer_grouped(
    x: Tensor, handle: Tensor, ends: Tensor, out_features: int, swiglu: bool, sources: Tensor | None = None, *_: Any
) -> Tensor:
    return x.new_empty(((x if sources is None else sources).shape[0], out_features))


linear = define(
    "linear(Tensor x, Tensor handle, Tensor? bias, int out_features, bool swiglu) -> Tensor",
    lambda x, handle, bias, out_features, swiglu: matrix_of(handle).multiply(x, bias, swiglu),
    _infer_product,
)
grouped_linear = define(
    "grouped_linear(Tensor x, Tensor handle, Tensor token_ends, int out_features, bool swiglu, Tensor? sources=None, "
    "bool is_settled=False, bool is_unsplit=False, Tensor? scales=None) -> Tensor",
    lambda x, handle, token_ends, out_features, *how: matrix_of(handle).multiply_grouped(x, token_ends, *how),
    _infer_grouped,
)
gather_rows = define(
    "gather_rows(Tensor rows, Tensor handle, int in_features) -> Tensor",
    lambda rows, handle, in_features: matrix_of(handle).gather_rows(rows),
    lambda rows, handle, in_features: rows.new_empty((*rows.shape, in_features), dtype=torch.bfloat16),
)
decode = define(
    "decode(Tensor handle, int[] shape, Device device, ScalarType? dtype=None) -> Tensor",
    lambda handle, *description: matrix_of(handle).decode(),
    lambda handle, shape, device, dtype=torch.bfloat16: handle.new_empty(shape, dtype=dtype, device=device),
)
