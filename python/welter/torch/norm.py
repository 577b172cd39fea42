"""The operator for a residual sum and its RMS norm. Its kernel lets the next product start early, through PDL."""

import torch
from torch import Tensor

from welter import _core
from welter.torch.native import queue_on
from welter.torch.ops import define


def fits(x: Tensor, residual: Tensor, weight: Tensor) -> bool:
    width = x.shape[-1]
    return (
        x.dtype == residual.dtype == weight.dtype == torch.bfloat16
        and x.device == residual.device == weight.device
        and (residual.shape, weight.shape) == (x.shape, (width,))
        and 0 < width <= _core.MOST_NORM_WIDTH
        and width % 8 == 0
    )


def _outputs(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _aligned(values: Tensor) -> Tensor:
    values = values.contiguous()
    return values.clone() if values.data_ptr() % 16 else values


def _run(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    if not fits(x, residual, weight):
        given = ", ".join(f"{list(each.shape)} of {each.dtype} on {each.device}" for each in (x, residual, weight))
        raise _core.Error(f"the norm needs BF16 rows of one width, a multiple of 8, on one device, not {given}")
    outputs, width = _outputs(x, residual, weight, epsilon), x.shape[-1]
    arrays = (_aligned(x), _aligned(residual), _aligned(weight), *outputs)
    first, second, scales, y, total = map(Tensor.data_ptr, arrays)
    _core.add_rms_norm(first, second, scales, y, total, x.numel() // width, width, epsilon, queue_on(x.device))
    return outputs


add_rms_norm = define(
    "add_rms_norm(Tensor x, Tensor residual, Tensor weight, float epsilon) -> (Tensor, Tensor)", _run, _outputs
)
