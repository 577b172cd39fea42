"""Operators that find their weight as they run, for engines that keep compiled graphs on disk.

Elsewhere a compiled graph holds each matrix's size and layout as constants, and both depend on the weights' values.
vLLM reuses a graph whenever the configuration is the same, without guards, and compiles equal layers once. So its
graphs see only a handle: a tensor of one element, whose address names the weight.
"""

import weakref

import torch
import torch.nn.functional as F
from torch import Tensor

from welter.torch import _ops
from welter.torch._tensor import PackedTensor

_weights: dict[int, Tensor] = {}


def handle_of(weight: Tensor) -> Tensor:
    """A new handle, which keeps `weight` alive. The weight may be packed or not."""
    handle = torch.zeros(1, dtype=torch.uint8, device=weight.device)
    _weights[handle.data_ptr()] = weight
    weakref.finalize(handle, _weights.pop, handle.data_ptr())
    return handle


def _linear(x: Tensor, handle: Tensor, bias: Tensor | None, out_features: int) -> Tensor:
    weight = _weights[handle.data_ptr()]
    if not isinstance(weight, PackedTensor):
        return F.linear(x, weight, bias).contiguous()
    return _ops.run_linear(x, weight._storage.packed, weight._storage.packing.info, bias, False, False)


def _grouped_linear(x: Tensor, handle: Tensor, token_ends: Tensor, out_features: int) -> Tensor:
    weight = _weights[handle.data_ptr()]
    assert isinstance(weight, PackedTensor)
    return _ops.grouped_linear(x, weight._storage.packed, weight._storage.packing.info, token_ends)


def _infer_product(x: Tensor, handle: Tensor, operand: Tensor | None, out_features: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


def _embedding(rows: Tensor, handle: Tensor, width: int) -> Tensor:
    weight = _weights[handle.data_ptr()]
    if not isinstance(weight, PackedTensor):
        return F.embedding(rows, weight)
    return _ops.gather_rows(weight._storage.packed, weight._storage.packing.info, rows)


linear = _ops._define(
    "linear_by_handle(Tensor x, Tensor handle, Tensor? bias, int out_features) -> Tensor", _linear, _infer_product
)
grouped_linear = _ops._define(
    "grouped_linear_by_handle(Tensor x, Tensor handle, Tensor token_ends, int out_features) -> Tensor",
    _grouped_linear,
    _infer_product,
)
embedding = _ops._define(
    "embedding_by_handle(Tensor rows, Tensor handle, int width) -> Tensor",
    _embedding,
    lambda rows, handle, width: rows.new_empty((*rows.shape, width), dtype=torch.bfloat16),
)
